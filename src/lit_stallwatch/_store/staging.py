"""Holds the files of a run that can't write to its own folder, until a process that can delivers them."""

import hashlib
import os
import shutil
from pathlib import Path

from lit_stallwatch._store.folder import claim
from lit_stallwatch._store.remote import Mirror, claim_remote, local_path

_DESTINATION = ".destination"


def stage(staging: Path, location: str) -> Path:
    """The folder that stands for `location`, the same for every rank."""
    folder = staging / hashlib.sha256(os.fsencode(location)).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _DESTINATION).write_bytes(os.fsencode(location))
    return folder


def deliver(staged: Path) -> str:
    """Returns where the files are now. If another run has taken their folder meanwhile, this one gets the next."""
    location = os.fsdecode((staged / _DESTINATION).read_bytes())
    if not local_path(location):
        Mirror(location := claim_remote(location), staged).upload()
        return location
    target = claim(Path(location))
    shutil.copytree(staged, target, ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copy, dirs_exist_ok=True)
    return str(target)

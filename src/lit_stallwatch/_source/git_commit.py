"""Reads a commit's files from git. It works on a copy of the index, so nothing in the repository is written."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._source.variant import StandIns

_ABSENT, _SUBMODULE = "000000", "160000"  # git's modes


def files_at(ref: str, folder: Path, staging: Path) -> StandIns:
    """Where the commit may differ from the working tree that `folder` is in. Its files are written under `staging`."""
    try:
        top = Path(_git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve()
    except StallWatchError as error:
        raise StallWatchError(f"{error} With --patch FILE, no git is needed.") from None
    try:
        commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except StallWatchError:
        raise StallWatchError(f"git knows no commit {ref} in {top}. In a shallow clone, fetch it first.") from None
    own = Path(tempfile.mkdtemp(dir=staging))
    index = own / "index"
    with suppress(FileNotFoundError):
        shutil.copy2(top / _git(top, "rev-parse", "--git-path", "index").removesuffix("\n"), index)
    untracked = _git(top, "ls-files", "-z", "--others", "--exclude-standard", index=index).split("\0")[:-1]
    # A name that ends in a slash is a repository of its own.
    found: StandIns = {str(top / name): None for name in untracked if not name.endswith("/")}
    options = "--raw", "-z", "--no-renames", "--no-abbrev", "--ignore-submodules=none"
    fields, names = _git(top, "diff", *options, commit, "--", index=index).split("\0"), []
    for modes_and_ids, name in zip(fields[::2], fields[1::2], strict=False):
        old_mode, new_mode, old_id, *_ = modes_and_ids.removeprefix(":").split()
        if old_mode == _SUBMODULE and (top / name / ".git").exists():
            found |= files_at(old_id, top / name, staging)
        elif old_mode == _ABSENT and new_mode != _SUBMODULE:
            found[str(top / name)] = None
        elif old_mode not in (_ABSENT, _SUBMODULE):
            names.append(name)
    _git(top, "read-tree", commit, index=index)
    # A checkout applies the user's line ends and filters, as it does in the working tree.
    _git(top, "checkout-index", "-z", "--stdin", f"--prefix={own}/files/", index=index, given="\0".join(names))
    return found | {str(top / name): own / "files" / name for name in names}


def _git(folder: Path, *words: str, index: Path | None = None, given: str = "") -> str:
    variables = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    # A split index would be written into the repository, and a hook may write anywhere.
    command = ["git", "-c", "core.splitIndex=false", "-c", f"core.hooksPath={os.devnull}", *words]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, input=os.fsencode(given), capture_output=True)
    except FileNotFoundError:
        raise StallWatchError("git is not installed.") from None
    if done.returncode:
        reason = os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: ").rstrip(".")
        raise StallWatchError(f"git says: {reason}.")
    return os.fsdecode(done.stdout)

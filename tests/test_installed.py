import json
import sys
from pathlib import Path

import numpy as np
import pytest

from lit_stallwatch._installed import is_installed

STANDARD_LIBRARY = str(Path(json.__file__).parent.parent)


@pytest.mark.parametrize(
    "path",
    [np.__file__, json.__file__, STANDARD_LIBRARY, "/usr/lib/dist-packages", r"C:\env\Lib\site-packages\timm\a.py"],
    ids=range(5),
)
def test_packages_and_the_standard_library_are_installed(path):
    assert is_installed(path)


@pytest.mark.parametrize(
    "path", [__file__, "train.py", "/home/my-site-packages/a.py", f"{STANDARD_LIBRARY}-project/a.py"], ids=range(4)
)
def test_a_folder_with_a_like_name_is_the_users_own(path):
    assert not is_installed(path)


def put_library(folder):
    """As `pip install --target` leaves it."""
    for name, text in {"imaging/__init__.py": "", "imaging-1.dist-info/RECORD": "imaging/__init__.py,,\r\n"}.items():
        (path := folder / name).parent.mkdir(parents=True)
        path.write_text(text)
    return folder / "imaging/__init__.py"


def test_only_the_files_that_an_installer_lists_are_installed_in_another_folder(tmp_path, monkeypatch):
    library = put_library(tmp_path / "real")
    (link := tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.setattr(sys, "path", [None, "missing.zip", str(link), *sys.path])

    assert is_installed(str(library)) and is_installed(str(link / "imaging/__init__.py"))
    assert not any(is_installed(str(link / name)) for name in ("train.py", "imaging/mine.py"))


def test_a_list_that_cannot_be_read_is_no_error(tmp_path, monkeypatch):
    library = put_library(tmp_path)
    (tmp_path / "imaging-1.dist-info/RECORD").write_bytes(b"\xff\xfe")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    assert not is_installed(str(library))

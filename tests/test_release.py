"""What a user installs."""

import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from jobs import ROOT
from packaging.utils import parse_wheel_filename

import lit_stallwatch
from lit_stallwatch._cli import main


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return Path(path)


def test_the_command_the_package_and_the_wheel_give_one_version(wheel, capsys):
    with pytest.raises(SystemExit) as end:
        main(["--version"])

    version = str(parse_wheel_filename(wheel.name)[1])
    assert (end.value.code, capsys.readouterr().out) == (0, f"stallwatch {version}\n")
    assert lit_stallwatch.__version__ == version


def test_the_wheel_has_every_file_of_the_source_and_no_other(wheel):
    files = [path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*") if path.is_file()]

    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert packed == {path.as_posix() for path in files if "__pycache__" not in path.parts and path.name[0] != "."}
    assert {"lit_stallwatch.pth", "lit_stallwatch/py.typed"} <= packed

from pathlib import Path

import fsspec
import pytest

from lit_stallwatch._store.folder import RunFolder, whole_file
from lit_stallwatch._store.staging import deliver, stage


@pytest.mark.parametrize("protocol", ["", "memory://"], ids=["local", "remote"])
def test_staged_files_reach_a_folder_that_no_other_run_has(protocol, tmp_path):
    location = f"{protocol}{tmp_path}/runs"
    staged = RunFolder(stage(Path("staging"), location))
    for path in (staged.report, staged.journal(0)):
        with whole_file(path) as file:
            file.write(b"whole")

    assert [deliver(staged.path) for _ in range(2)] == [location, f"{location}/run_2"]

    files, root = fsspec.core.url_to_fs(f"{location}/run_2")
    assert [files.cat(f"{root}/{name}") for name in ("report.json", "records/rank0.journal")] == [b"whole"] * 2
    assert not files.exists(f"{root}/.destination")

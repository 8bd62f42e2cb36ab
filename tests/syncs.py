"""Which of the operations in benchmarks/sync_cases.py make the host wait, with the torch that is installed."""

import json

import pytest
from jobs import ROOT

from lit_stallwatch._torch.versions import assigns_scalars_on_device

BLOCKS = json.loads((ROOT / "benchmarks" / "sync_truth.json").read_text())["blocks"]
if assigns_scalars_on_device():
    BLOCKS["assign_number_to_element"] = False


def skip_unless_it_syncs(case):
    if not BLOCKS[case]:
        pytest.skip(f"{case} makes no sync with this torch")

"""What users stored with a release opens whole in every later one. Never change a sample: add one."""

import json

import msgspec
import pytest
from jobs import DATA

from lit_stallwatch import analyze
from lit_stallwatch._model import samples, settings
from lit_stallwatch._model.comparison import Comparison
from lit_stallwatch._model.report import SCHEMA
from lit_stallwatch._model.tuning import Tuning
from lit_stallwatch._model.verification import Verification
from lit_stallwatch._report.comparison import comparison_json
from lit_stallwatch._store.journal import VERSION, read_journal

FORMATS = DATA / "formats"
PROBE_ENTRIES = [
    kind
    for module in (samples, settings)
    for kind in vars(module).values()
    if hasattr(kind, "__struct_config__") and kind.__struct_config__.tag
]


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


@pytest.mark.parametrize("schema", range(1, SCHEMA + 1))
def test_a_report_opens_whole(schema):
    path = FORMATS / f"report-{schema}.json"

    assert holds(analyze(path).to_dict(), {**json.loads(path.read_text()), "schema": SCHEMA})


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_run_opens_whole_with_the_rank_that_shared_no_disk(version):
    report = analyze(FORMATS / f"journal-{version}").to_dict()

    assert [(rank["rank"], rank["steps"]) for rank in report["loops"]["train"]["ranks"]] == [(0, 15), (1, 15)]
    assert (report["findings"][0]["kind"], report["findings"][0]["rank"]) == ("straggler", 1)
    assert [site["line"] for finding in report["findings"] for site in finding["sites"]] == [7, 9]
    assert (len(report["windows"]), report["caveats"]) == (1, [])


@pytest.mark.parametrize("kind", PROBE_ENTRIES)
def test_each_entry_of_a_probe_has_a_sample_that_opens_whole(kind):
    """The reader skips an entry that no longer fits its type, so nothing else would show that loss."""
    journals = map(read_journal, FORMATS.glob("journal-*/records/rank0.journal"))
    stored = [data for each in journals for data in each.undecoded.get(kind.__struct_config__.tag, ())]

    assert stored
    for data in stored:
        written_again = msgspec.msgpack.encode(msgspec.msgpack.decode(data, type=kind))
        assert holds(msgspec.msgpack.decode(written_again), msgspec.msgpack.decode(data))


def test_a_run_with_samples_gives_its_lines():
    findings = analyze(FORMATS / "journal-1-probes").to_dict()["findings"]

    lines = {each["kind"]: each["sites"][0]["line"] for each in findings if each["sites"]}
    assert holds(lines, {"slow_line": 26, "data_wait": 15, "hang": 30})


def test_the_json_of_compare_keeps_its_fields():
    stored = json.loads((FORMATS / "comparison-1.json").read_bytes())
    added_since = {side: {"path": side, "caveats": []} for side in ("before", "after")}

    assert stored["gone"]
    assert holds(json.loads(comparison_json(msgspec.convert(stored | added_since, Comparison))), stored)


def test_the_json_of_tune_keeps_its_fields():
    stored = (FORMATS / "tuning-1.json").read_bytes()

    assert holds(msgspec.to_builtins(msgspec.json.decode(stored, type=Tuning)), json.loads(stored))


def test_a_journal_cut_or_damaged_anywhere_is_read_as_far_as_it_goes(tmp_path):
    data = (FORMATS / "journal-1" / "records" / "rank0.journal").read_bytes()
    (path := tmp_path / "run" / "records" / "rank0.journal").parent.mkdir(parents=True)
    rows = []
    for at in range(200, len(data), 23):
        path.write_bytes(data[:at])
        rows.append(len(read_journal(path).table.values))
        path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        assert str(analyze(tmp_path / "run"))

    assert rows == sorted(rows)
    assert rows[-1] >= 15


def test_a_newer_journal_is_refused_with_the_way_out(tmp_path):
    (path := tmp_path / "records" / "rank0.journal").parent.mkdir()
    path.write_bytes(b"stallwatch journal 99\n")

    with pytest.raises(ValueError, match="Upgrade"):
        analyze(tmp_path)


def test_the_json_of_verify_keeps_its_fields():
    stored = (FORMATS / "verification-1.json").read_bytes()
    written_again = msgspec.json.encode(msgspec.json.decode(stored, type=Verification))

    assert holds(json.loads(written_again), json.loads(stored))

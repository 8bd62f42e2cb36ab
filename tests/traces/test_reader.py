"""Trace files as people save them, damage them, or mistake other things for them."""

import codecs
import gzip
import json
import os
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jobs import finding, python, warned
from traces import Recorder, synced_step

from lit_stallwatch import analyze
from lit_stallwatch._cli import main
from lit_stallwatch._commands import progress
from lit_stallwatch._traces import scanner, source

seeded = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def text():
    return Recorder().steps(synced_step).save().read_text()


def report_of(data):
    Path("trace.json").write_bytes(data)
    return analyze("trace.json").to_dict()


FORMS = {
    "gzipped": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no bom, gzipped": lambda text: gzip.compress(text.encode("utf-16-be")),
    "one line": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    "bare array": lambda text: json.dumps(json.loads(text)["traceEvents"]).encode(),
    "reversed": lambda text: json.dumps(json.loads(text)["traceEvents"][::-1]).encode(),
    "keys after the events": lambda text: json.dumps({**json.loads(text), "traceName": "x"}).encode(),
    "old categories": lambda text: text.replace('"kernel"', '"Kernel"').replace("cuda_runtime", "Runtime").encode(),
}


@pytest.mark.parametrize("chunk", [1 << 20, 512])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_report(text, form, chunk, monkeypatch):
    expected = report_of(text.encode())
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk)

    assert report_of(FORMS[form](text)) == expected


@pytest.mark.parametrize(("name_kib", "fits"), [(600, True), (2000, False)])
def test_an_event_may_span_many_chunks_up_to_a_limit(text, name_kib, fits, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_EVENT_BYTES", 1 << 20)
    data = text.replace('"gemm"', f'"{"a" * (name_kib << 10)}"', 1).encode()

    if fits:
        assert warned(report_of(data)) == ["sync"]
    else:
        with pytest.raises(ValueError, match="1 MiB without an event"):
            report_of(data)


def test_rocm_names(text):
    assert warned(report_of(text.replace('"cudaS', '"hipS').replace('"cudaM', '"hipM').encode())) == ["sync"]


@pytest.mark.parametrize("name", [b'a "quoted" name', b"C:\\path", b"two\nlines", b"\xff\xfe"])
def test_a_bad_name_costs_at_most_its_own_event(text, name, capsys):
    Path("trace.json").write_bytes(text.encode().replace(b"aten::mm", name, 1))

    assert main(["analyze", "trace.json", "--json"]) == 0

    out, err = capsys.readouterr()
    assert finding(json.loads(out), "sync")["saving"] == pytest.approx(0.25, abs=0.005)
    assert ("skipped 1 unreadable" in err) == (name[:1] in b"aC")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_short_is_read_as_far_as_it_goes(text, pack, capsys):
    data = pack(text.encode())
    Path("trace.json").write_bytes(data[: len(data) * 4 // 5])

    assert main(["analyze", "trace.json"]) == 0
    assert "cut short" in capsys.readouterr().err


@pytest.fixture
def slow_machine(monkeypatch):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(step=10).__next__))


def test_a_long_read_shows_its_progress(text, capsys, slow_machine):
    Path("trace.json").write_text(text + " " * (1 << 20))

    assert main(["analyze", "trace.json"]) == 0
    assert capsys.readouterr().err.endswith("stallwatch: reading trace.json: 100%\n")


NO_TRACES = {
    "empty": b"",
    "text": b"hello",
    "binary": bytes(range(256)),
    "other json": b'{"a": [1, 2]}',
    "numbers": b"[1, 2, 3]",
    "no events": b'{"traceEvents": []}',
    "deep": b'{"traceEvents": [' + b"[" * 100_000,
    "deep before the events": b'{"a":' * 100_000,
    "packed blanks": gzip.compress(b'{"traceEvents": [' + b" " * (200 << 20), 1),
    "newer report": b'{"schema": 2, "loops": {}}',
}


@pytest.mark.parametrize("content", [*NO_TRACES, "missing", "folder"])
def test_what_is_no_trace_gets_one_line_and_status_2(content, capsys, slow_machine):
    if content in NO_TRACES:
        Path("input").write_bytes(NO_TRACES[content])
    elif content == "folder":
        Path("input").mkdir()

    assert main(["analyze", "input"]) == 2

    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err.startswith("stallwatch: input")) == ("", 1, True)


def test_a_refused_file_is_closed_at_once(monkeypatch):
    Path("input").write_bytes(b"hello")
    opened, open_path = [], Path.open
    monkeypatch.setattr(Path, "open", lambda *args, **kwargs: opened.append(open_path(*args, **kwargs)) or opened[-1])

    with pytest.raises(ValueError, match="not a profiler trace"):
        analyze("input")

    assert {file.closed for file in opened} == {True}


@seeded
@given(st.data())
def test_damage_anywhere_gives_a_report_or_a_clear_error(text, data):
    raw = bytearray(text.encode())
    for _ in range(data.draw(st.integers(1, 6))):
        at = data.draw(st.integers(0, len(raw) - 1))
        raw[at : at + data.draw(st.integers(0, 40))] = data.draw(st.binary(max_size=4))
    Path("trace.json").write_bytes(raw)

    assert main(["analyze", "trace.json", "--html", "page.html"]) in (0, 2)


values = st.one_of(
    st.none(), st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text(max_size=4), st.just([])
)


@seeded
@given(
    st.lists(
        st.tuples(st.integers(0, 69), st.sampled_from(["ts", "dur", "tid", "name", "cat", "args", "ph"]), values),
        max_size=30,
    )
)
def test_any_value_in_any_field_gives_a_sound_report(text, changes):
    events = json.loads(text)["traceEvents"]
    for index, key, value in changes:
        events[index][key] = value

    report = report_of(json.dumps(events).encode())

    assert report["loops"]["trace"]["step_ms"] >= 0
    assert all(0 <= (each["saving"] or 0) < 1 for each in report["findings"])


def test_names_from_a_trace_cannot_move_the_terminals_cursor(text, capsys):
    Path("trace.json").write_text(text.replace("aten::item", "aten::\\u001b[2Jitem"))

    main(["analyze", "trace.json"])

    assert "\x1b" not in (out := capsys.readouterr().out)
    assert "\\x1b[2Jitem" in out


def test_a_trace_with_no_device_or_loader_reports_them_as_unknown():
    job = Recorder()
    job.steps(lambda job, _: (job.span("cpu_op", "aten::item", job.now, 1), job.host(1)))

    report = analyze(job.save()).to_dict()

    assert (report["findings"], report["windows"][0]["device_busy_ms"]) == ([], None)
    assert report["loops"]["trace"]["breakdown_ms"]["data_wait"] is None


def test_analysing_imports_no_torch(text):
    code = "import sys; from lit_stallwatch._cli import main; main(['analyze', 'trace.json', '--html', 'a.html']); "
    done = python("-c", code + "assert not {'torch', 'lightning'} & set(sys.modules)")

    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("options", [[], ["--json"], ["--html", "page.html"]])
def test_a_file_name_that_is_not_utf8(text, options, capsys):
    Path(name := os.fsdecode(b"caf\xe9.json")).write_text(text[:-200])

    assert main(["analyze", name, *options]) == 0
    assert "caf\\udce9.json" in capsys.readouterr().out.replace("\\\\", "\\")
    assert main(["compare", name, name, "--json"]) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="has no /dev/stdin")
def test_a_trace_from_a_pipe(text):
    done, empty = (python("-m", "lit_stallwatch", "analyze", "/dev/stdin", "--json", input=each) for each in (text, ""))

    assert json.loads(done.stdout)["loops"] == report_of(text.encode())["loops"]
    assert json.loads(done.stdout)["windows"][0]["path"] == "/dev/stdin"
    assert (empty.returncode, "/dev/stdin is empty" in empty.stderr) == (2, True)


def test_a_report_that_is_cut_short_is_called_that(text):
    with pytest.raises(ValueError, match="damaged report"):
        report_of(json.dumps(report_of(text.encode()), indent=2)[:300].encode())


def test_the_older_autograd_profilers_export():
    event = {"name": "aten::add", "ph": "X", "ts": 1, "dur": 5, "tid": 1, "pid": "CPU functions", "args": {}}

    assert report_of(json.dumps([event]).encode())["loops"]["trace"]["step_ms"] == pytest.approx(0.005, abs=1e-5)

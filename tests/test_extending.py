"""A fix, a finding, a probe and an adapter can each be added as docs/architecture.md and extensions/ show."""

import inspect
import json
import re
import runpy
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from jobs import DATA, ROOT, Net, finding, fit, loader, sleep, warned
from msgspec.structs import replace
from projects import change_of, offered, project_of, record_of
from torch.optim.optimizer import register_optimizer_step_pre_hook

import lit_stallwatch
from lit_stallwatch import StallWatch, analyze
from lit_stallwatch._analysis.paths import analyse_paths
from lit_stallwatch._findings import RULES
from lit_stallwatch._findings.rule import Rule
from lit_stallwatch._fixes import FIXES
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Finding
from lit_stallwatch._record.probe import Probe
from lit_stallwatch._record.probes import PROBES
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._store.folder import RunFolder
from lit_stallwatch._store.journal import Journal, read_journal
from lit_stallwatch._store.results import pack, pack_peers
from lit_stallwatch._worker import work

pytestmark = pytest.mark.usefixtures("fake_clock")
JOURNAL = Path("stallwatch/records/rank0.journal")


@pytest.fixture
def example():
    """What the examples define, and each rule by its name. The lists are put back afterwards."""
    names, rules, probes = {"__name__": __name__}, list(RULES), list(PROBES)
    fixes = list(FIXES)
    in_the_manual = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.S)
    for code in [*in_the_manual, *map(Path.read_text, (ROOT / "tests" / "extensions").glob("*.py"))]:
        exec(code, names)
        names |= {rule.name: rule for rule in [names.get("RULE")] if rule}
    yield names
    RULES[:], PROBES[:], FIXES[:] = rules, probes, fixes


@pytest.mark.usefixtures("other_tests_hidden")
@pytest.mark.parametrize("foreach", [False, None])
def test_a_new_fix_is_found_and_tried(example, foreach):
    source = f"import torch\n\n\ndef make(net):\n    return torch.optim.Adam(net.parameters(), foreach={foreach})\n"
    source += "run(make)\n"
    project = project_of(source)
    FIXES.append(example["Foreach"]())

    def with_optimizer(make):
        net = type("Slow", (Net,), {"configure_optimizers": make})(10)
        with register_optimizer_step_pre_hook(lambda *_: sleep(30)):
            fit(net, watch=StallWatch(wait=2, warmup=1, active=2))

    runpy.run_path(project.layout.files[0], {"run": with_optimizer}, "__main__")

    found = offered(Measured(analyse_paths([Path("stallwatch")]), record_of(project), 1))
    patched = [change_of(each).applied_to(Variant()).edited for each in found if each.finding.subject == "foreach"]
    assert patched == ([{project.layout.files[0]: source.replace("False", "True")}] if foreach is False else [])


@pytest.mark.parametrize("slow", [True, False])
def test_a_new_rule_is_ranked_judged_and_shown(example, slow, caplog):
    class Stepping(Net):
        def optimizer_step(self, *args, **kwargs):
            sleep(30 * slow)
            super().optimizer_step(*args, **kwargs)

    RULES.append(example["slow_optimizer"])

    report = fit(Stepping(10))

    assert warned(report) == ["slow_optimizer"] * slow
    assert ("The optimizer takes longer" in caplog.text) == slow
    if slow:
        assert finding(report, "slow_optimizer")["saving"] == pytest.approx(0.5, abs=0.01)
        assert report["saving_if_all_fixed"] == pytest.approx(0.5, abs=0.01)
        assert report["loops"]["train"]["verdict"] == "host_bound"


@pytest.mark.parametrize(("sizes", "kinds"), [((4, 8), ["uneven_batches"]), ((4, 4), []), ((4, None), [])])
def test_a_new_rule_across_ranks_gets_what_each_rank_has_sent(example, sizes, kinds):
    RULES.append(example["uneven_batches"])
    folder = RunFolder(Path(shutil.copytree(DATA / "runs" / "even_ranks", "run")))
    for path, size in zip(folder.journals(), sizes, strict=True):
        Journal(path, None).add(replace(read_journal(path).loops[0], batch_size=size))
    folder.peers.write_bytes(pack_peers([pack(work(folder, 1, from_disk=False))]))
    folder.journal(1).unlink()  # as if the ranks shared no disk

    report = analyze("run")

    assert warned(report.to_dict()) == kinds
    assert ("from 4 to 8 samples" in str(report)) == bool(kinds)


def test_a_saving_across_ranks_is_priced_and_joins_that_of_all_fixes(example):
    def find(job):
        half_ms = np.mean([rank.step_ms for rank in job.ranks]) / 2
        yield Finding(kind="reduces_twice", saved_ms=half_ms, basis="measured", title="", message="", fix="")

    before = analyze(DATA / "runs" / "even_ranks").to_dict()
    RULES.append(Rule(("reduces_twice",), find_across_ranks=find, verdict="communication_bound"))

    report = analyze(DATA / "runs" / "even_ranks").to_dict()

    found, loop = finding(report, "reduces_twice"), report["loops"]["train"]
    assert (found["severity"], found["rank"], loop["verdict"]) == ("warning", None, "communication_bound")
    assert found["saving"] == pytest.approx(loop["run_share"] / 2)
    assert report["saving_if_all_fixed"] == pytest.approx(before["saving_if_all_fixed"] + found["saving"])
    assert loop["fixed_step_ms"] == pytest.approx(before["loops"]["train"]["fixed_step_ms"] - loop["step_ms"] / 2)


def test_a_new_probes_entries_come_back_and_a_reader_that_knows_none_skips_them(example):
    PROBES.append(example["ThreadCounter"])

    report = fit(data=loader(250))

    assert [entry.step for entry in read_journal(JOURNAL).entries(example["Threads"])] == [0, 100, 200]
    assert (report["loops"]["train"]["steps"], report["caveats"]) == (250, [])


def test_a_probe_can_write_from_a_loaders_worker(example):
    class InWorker(msgspec.Struct, tag=True):
        pass

    class Forked(Probe):
        def after_fork(self):
            self.stage.output.add(InWorker())

    PROBES.append(Forked)

    report = fit(data=loader(5, num_workers=2, multiprocessing_context="fork"), max_epochs=2)

    assert len(read_journal(JOURNAL).entries(InWorker)) == 2  # the first epoch's workers start before the probes do
    assert (report["loops"]["train"]["steps"], report["caveats"]) == (10, [])


def test_a_new_adapter_gets_the_options_and_the_report(example):
    watch = example["EngineWatch"](active=0, dirpath="mine")

    watch.on_start(steps=20)
    for _ in range(20):
        watch.on_fetch()
        sleep(10)
        watch.on_batch()
        sleep(10)
    watch.on_end()

    assert finding(watch.report().to_dict(), "data_wait")["saving"] == pytest.approx(0.5, abs=0.01)
    assert analyze("mine").to_dict()["loops"]["train"]["steps"] == 20


def test_a_stored_kind_from_a_later_version_is_shown():
    report = fit(data=loader(20, fetch_ms=10))
    report["findings"][0]["kind"] = "not_yet_invented"
    Path("later.json").write_text(json.dumps(report))

    assert "waits for the data loader" in str(analyze("later.json"))


SHARED = {
    "wait": 15,
    "warmup": 2,
    "active": 5,
    "repeat": 1,
    "dirpath": None,
    "min_saving": 0.05,
    "trace_ranks": (0,),
    "simulate_gpu": False,
    "all_loggers": False,
}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("StallWatch", {}),
        ("Watcher", {"log_every_n_steps": 50, "device": None}),
        ("HFStallWatch", {}),
    ],
)
def test_each_front_end_keeps_its_released_signature(name, own):
    parameters = inspect.signature(getattr(lit_stallwatch, name)).parameters.values()

    assert {each.name: each.default for each in parameters} == SHARED | own
    assert all(each.kind is each.KEYWORD_ONLY for each in parameters)


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="wiat"):
        StallWatch(wiat=3)

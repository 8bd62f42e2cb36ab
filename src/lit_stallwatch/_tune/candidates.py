"""The fixes to try, from a run's findings, the most promising first."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from lit_stallwatch._advice.operations import Advice
from lit_stallwatch._advice.switches import ADVICE, WITH_CUDA_GRAPHS
from lit_stallwatch._judge.timing import LEAST_GAIN
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.report import Effect, Finding, most_changed
from lit_stallwatch._source.switches import trainer_keywords
from lit_stallwatch._source.variant import Variant
from lit_stallwatch._tune.editor import Change, Editor
from lit_stallwatch._words import sentence

_MOSTLY_BUSY = 0.7  # of a step. A choice: a GPU that works less waits for the host, and faster kernels gain little
_REDUCE_OVERHEAD = 'mode="reduce-overhead"'
_OUTPUTS_ARE_OVERWRITTEN = (
    "With CUDA graphs, each call of the compiled model overwrites the outputs of the call before. Clone any that you "
    "keep."
)
LOADER_KEYWORDS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")


@dataclass(frozen=True, slots=True)
class Candidate:
    title: str
    finding: Finding
    predicted: float  # the share of a step that it should save
    changes: Effect
    change: Change
    loader_keywords: tuple[str, ...] = ()  # that it sets

    @property
    def changes_rounding(self) -> bool:
        """A loader's settings change which random numbers are drawn, but a trial takes that out."""
        return self.changes == "numerics" and self.finding.kind not in ("data_wait", "epoch_start")

    @property
    def key(self) -> object:
        """The same for the same fix in a later run, where its lines may have moved."""
        return self.title, tuple(edit.text for _, edit in self.change.edits)

    @property
    def is_ceiling(self) -> bool:
        """Whether `predicted` is only the most that it could save."""
        return self.finding.basis == "bound"

    @property
    def compiles(self) -> bool:
        return self.finding.subject == "compile"

    @property
    def caution(self) -> str | None:
        """What a trial can't show, for whoever applies the patch."""
        return _OUTPUTS_ARE_OVERWRITTEN if self.finding.advised.get("cuda_graphs") else None


def candidates(run: Measured, variant: Variant, script: list[str]) -> list[Candidate]:
    editor = Editor(variant, run.record, script)
    found: list[Candidate] = []
    for finding in _with_each_way_to_compile(_findings_of(run), editor):
        predicted = (finding.saved_ms or 0) / run.step_ms
        switch = "cuda_graphs" if finding.advised.get("cuda_graphs") else finding.subject
        if finding.loop == "train" and predicted >= LEAST_GAIN and switch not in run.loop.unsafe_settings:
            found += _line_and_setting_fixes(finding, predicted, run, editor)
            found += _loader_fixes(finding, predicted, editor)
    # A ceiling is seldom reached. Compiling is slow to try, and hides the operators that other fixes are found in.
    return sorted(found, key=lambda each: (each.compiles, -each.predicted / (2 if each.is_ceiling else 1)))


def _findings_of(run: Measured) -> list[Finding]:
    """Mixed precision is worth a trial in compiled code, whatever it was priced at or has gained without compiling.

    Compiling makes casts cheap, and hides the operators from which a saving could be estimated.
    """
    findings, busy = run.results.findings, run.loop.device_busy or 0
    if not run.is_compiled or "mixed_precision" in run.loop.settings_in_use or busy < _MOSTLY_BUSY:
        return findings
    advice = ADVICE["mixed_precision"]
    worth_a_trial = Finding(
        kind="setting",
        subject="mixed_precision",
        loop="train",
        saved_ms=busy * run.step_ms,
        basis="bound",
        title="Mixed precision in the compiled code",
        message="",
        fix=advice.fix,
        changes=advice.changes,
    )
    return [*(each for each in findings if each.subject != "mixed_precision"), worth_a_trial]


def _with_each_way_to_compile(findings: list[Finding], editor: Editor) -> Iterator[Finding]:
    """CUDA graphs come first wherever launches set the pace, as a sync can hide from the estimate what they gain."""
    is_launch_bound = any(each.kind == "launch_bound" and each.loop == "train" for each in findings)
    for finding in findings:
        if finding.subject != "compile":
            yield finding
            continue
        advises_graphs = finding.advised.get("cuda_graphs")
        if (advises_graphs or is_launch_bound) and not editor.may_keep_outputs():
            yield finding if advises_graphs else _reworded(finding, WITH_CUDA_GRAPHS, {"cuda_graphs": True})
        yield _reworded(finding, ADVICE["compile"], {}) if advises_graphs else finding


def _reworded(finding: Finding, advice: Advice, advised: dict[str, bool | int]) -> Finding:
    return replace(finding, title=sentence(advice.what), advised=advised, sites=[])


def _line_and_setting_fixes(finding: Finding, predicted: float, run: Measured, editor: Editor) -> Iterator[Candidate]:
    if finding.subject == "mixed_precision" and not run.record.has_bfloat16:
        return  # float16 can overflow long after a trial has ended
    pasted = [(site, change) for site in finding.sites if site.changes != "training" and (change := editor.paste(site))]
    if pasted:
        changes = most_changed(site.changes for site, _ in pasted) or "nothing"
        edits = reduce(Change.__add__, [change for _, change in pasted])
        yield Candidate(_title(finding), finding, predicted, changes, edits)
    elif finding.kind == "setting" and (change := _setting(finding, run, editor)):
        yield Candidate(_title(finding), finding, predicted, finding.changes or "numerics", change)


def _title(finding: Finding) -> str:
    titles: dict[str | None, str] = {
        "anomaly_mode": "No anomaly detection",
        "launch_blocking": "No CUDA_LAUNCH_BLOCKING",
        "cudnn_benchmark": "No cudnn.benchmark",
        "threads": f"torch.set_num_threads({finding.advised.get('threads')})",
    }
    if finding.kind == "setting":
        return titles.get(finding.subject, finding.title)
    return "No waits for copies" if finding.kind == "blocking_copy" else "No waits for the GPU"


def _loader_fixes(finding: Finding, predicted: float, editor: Editor) -> Iterator[Candidate]:
    if finding.advised.get("index_by_batch") and (change := editor.index_by_batch()):
        yield Candidate("Index the tensors once for each batch", finding, predicted, "numerics", change)
    values = {name: finding.advised[name] for name in LOADER_KEYWORDS if name in finding.advised}
    made = {name: change for name, value in values.items() if (change := editor.set_on_loader(name, value))}
    in_source = [name for name, change in made.items() if not change.to_set]
    for names in filter(None, [in_source, *([name] for name in made if name not in in_source)]):
        draws = {"num_workers", "persistent_workers"} & set(names)
        change = reduce(Change.__add__, [made[name] for name in names])
        title = ", ".join(f"{name}={values[name]}" for name in names)
        changes: Effect = (finding.changes or "numerics") if draws else "nothing"
        yield Candidate(title, finding, predicted, changes, change, tuple(names))


def _setting(finding: Finding, run: Measured, editor: Editor) -> Change | None:
    """For one whose finding has no drop-in line."""
    framework, with_graphs = run.record.framework, bool(finding.advised.get("cuda_graphs"))
    match finding.subject, framework:
        case "launch_blocking", _ if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            return Change(unset=("CUDA_LAUNCH_BLOCKING",), to_set="Unset CUDA_LAUNCH_BLOCKING")
        case "threads", _ if "threads" in finding.advised:
            return editor.set_threads(finding.advised["threads"])
        case "mixed_precision", None:
            return editor.set_on_trainer("mixed_precision", '"bf16"') or editor.autocast()
        case "mixed_precision", "lightning" if editor.mentions("plugins="):
            return None
        case ("mixed_precision", _) | ("tf32" | "compile", "transformers"):
            switch = "cuda_graphs" if with_graphs else finding.subject or ""
            return editor.set_on_trainer(*trainer_keywords(framework, bfloat16=True, optimizer="")[switch])
        case "compile", _:
            return editor.compile_model(_REDUCE_OVERHEAD * with_graphs)
        case "channels_last", _:
            return editor.call_on_model("to(memory_format=torch.channels_last)")
    return None

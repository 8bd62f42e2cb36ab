"""The phrases that the log, the report and the pages share, so that one thing is said in one way everywhere."""

import textwrap
from collections.abc import Iterable

from lit_stallwatch._analysis.verdict import counts_in_all, is_offered
from lit_stallwatch._findings import rule_of
from lit_stallwatch._fixes import fix_named
from lit_stallwatch._model.report import TRACE_LOOP, ComputeRow, Finding, Loop, Results, Run, Site
from lit_stallwatch._model.steps import MIB
from lit_stallwatch._words import counted, duration, file_name, gibibytes, listed, nearby, number, percent, plain, rate

WIDTH = 100  # characters in a line
MIN_SHOWN_SHARE = 0.005  # of a step or of the run, for one of its parts
SHOWN_COMPUTE_ROWS = 3
OF_OPERATORS = "These are of the operators' time in the profiled steps, and not of a whole step."
_NEARLY_ALL_OF_RUN = 0.98  # with so little outside its steps, a share of the run is one of the step too
_NOTABLY_MORE = 0.02  # of the run
_CHANGES_BEHAVIOUR = "[changes behaviour]"
_PRECISIONS: dict[str | None, str] = {"half": "16 bits", "tf32": "TF32"}
_STEPS_FROM: dict[str | None, str] = {
    "loader": "A step is one batch from the DataLoader.",
    "optimizer": "A step ends at each step of the optimizer.",
    "module": "A step begins at each call of the model.",
}


def gain(finding: Finding, results: Results | None) -> str:
    """What fixing it is worth, as a sentence."""
    if finding.saving is None or not results:
        return ""
    loop, rule = results.loops[finding.loop], rule_of(finding)
    after_ms = step_once_fixed_ms(finding, loop)
    figures = f" ({number(loop.step_ms or 0)} -> {number(after_ms)} ms a step)" if after_ms else ""
    return f"{'It' if rule.is_opportunity else 'Fixing it'} would cut the run's time by {short_gain(finding)}{figures}."


def step_once_fixed_ms(finding: Finding, loop: Loop) -> float | None:
    """Only where its share of the run is a share of the step too."""
    is_of_step = (loop.run_share or 0) >= _NEARLY_ALL_OF_RUN and rule_of(finding).shortens_steps
    saving = finding.expected_saving
    return loop.step_ms * (1 - saving) if is_of_step and loop.step_ms and saving is not None else None


def short_gain(finding: Finding) -> str:
    if finding.saving is None:
        return "cost unknown" if finding.own_sites and rule_of(finding).has_saving and not finding.in_library else ""
    return {"rough": "about ", "bound": "up to "}.get(finding.basis or "", "") + percent(finding.saving)


def where(finding: Finding, results: Results | None = None) -> str:
    """The loop and rank, where there is more than one that it could be."""
    many_ranks = bool(results and results.loops[finding.loop].ranks) and not rule_of(finding).names_rank
    names = [] if finding.loop in ("train", TRACE_LOOP) else [finding.loop]
    names += [f"rank {finding.rank}"] if many_ranks and finding.rank is not None else []
    return f" [{', '.join(names)}]" if names else ""


def place(site: Site) -> str:
    """Short: from the current folder, or for a library from its own."""
    return nearby(site.place.rpartition("site-packages/")[2]) if site.file else site.place


def site_facts(site: Site) -> str:
    facts = [site.file and site.op, site.per_step and rate(site.per_step)]
    facts += [f"{percent(site.share)} of the time{_computing_and_waiting(site)}" if site.share is not None else None]
    facts += [f"waits {duration(site.blocked_ms)}" if site.blocked_ms else None]
    facts += [f"through {site.library_frame}" if site.library_frame else None]
    return ", ".join(str(fact) for fact in facts if fact)


def _computing_and_waiting(site: Site) -> str:
    times = {"computing": site.cpu_ms or 0, "waiting": site.waiting_ms or 0}
    shown = [f"{duration(ms)} {what}" for what, ms in times.items() if ms > 0.1 * sum(times.values())]
    return f" ({', '.join(shown)})" if shown else ""


def fix_words(of: Site | Finding) -> str:
    return f"{of.fix} {_CHANGES_BEHAVIOUR}" if of.changes == "training" else of.fix


def small_print(findings: Iterable[Finding], earlier: Iterable[Finding] = ()) -> str:
    """What holds for many fixes is said once for them all, and not if it was said for the `earlier` ones."""
    said = _small_print(earlier)
    return " ".join(each for each in _small_print(findings) if each not in said)


def _small_print(findings: Iterable[Finding]) -> list[str]:
    findings = [each for each in findings if is_offered(each)]
    changes = {each.changes for each in findings} | {site.changes for each in findings for site in each.sites}
    sentences = {
        "A fix can change rounding or random numbers.": "numerics" in changes,
        f"A fix marked {_CHANGES_BEHAVIOUR} can change what is trained, logged or saved.": "training" in changes,
        '"Up to" is a ceiling: only a trial can tell how near a fix comes.': any(
            each.basis == "bound" for each in findings
        ),
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def caveats(results: Results) -> list[str]:
    return list(filter(None, [small_print(results.findings), _more_than_their_sum(results), *results.caveats]))


def _more_than_their_sum(results: Results) -> str:
    stalls = [each for each in results.findings if counts_in_all(each) and each.loop in results.first_stage]
    joint, total = results.saving_if_all_fixed or 0, sum(each.saving or 0 for each in stalls)
    if len(stalls) < 2 or joint < total + _NOTABLY_MORE:
        return ""
    return (
        f"Fixing all the warnings and notes saves {percent(joint)}, which is more than the sum of their savings: "
        "with only one fixed, some of its wait moves to another."
    )


def verdict(loop: Loop) -> str:
    """A stored report has only the summary."""
    return f"{loop.headline}. {loop.detail}".strip() if loop.headline else loop.summary


def steps(loop: Loop) -> str:
    return f"{counted(loop.steps, 'step')} of {'an unknown time' if loop.step_ms is None else duration(loop.step_ms)}"


def throughput(loop: Loop) -> str:
    rates = (("samples", loop.samples_per_s), ("tokens", loop.tokens_per_s))
    shown = [f"{number(per_s)} {what}" for what, per_s in rates if per_s]
    facts = [f"{' and '.join(shown)} a second{' over all ranks' if loop.ranks else ''}"] if shown else []
    if loop.flops_utilization is not None:
        precision = _PRECISIONS.get(loop.peak_precision, loop.peak_precision)
        facts.append(f"{percent(loop.flops_utilization)} of the GPU's peak arithmetic in {precision}")
    return f"Throughput: {'; '.join(facts)}." if facts else ""


def steps_from(loop: Loop) -> str:
    """What counts as a step, where the user has not marked them."""
    return _STEPS_FROM.get(loop.steps_from, "")


def run_time(results: Results) -> str:
    """Where the whole run's time went. Savings are shares of it, less start-up, our own time and `other`."""
    split = results.run_time_ms or {}
    whole_ms = sum(split.values())
    shown = [f"{run_part(name)} {ms / whole_ms:.0%}" for name, ms in split.items() if ms > MIN_SHOWN_SHARE * whole_ms]
    return f"The run took {duration(whole_ms)}: {', '.join(shown)}." if shown else ""


def memory(run: Run) -> str:
    peak, whole = run.peak_memory_bytes, run.device_memory_bytes
    return f"GPU memory peaked at {gibibytes(peak / MIB)} of {gibibytes(whole / MIB)}." if peak and whole else ""


def settings_in_use(loop: Loop) -> str:
    names = [fix.advice.what if (fix := fix_named(subject)) else subject for subject in loop.settings_in_use]
    return f"Already in use: {listed(names, len(names))}." if names else ""


def speed(flops_per_s: float) -> str:
    prefix, size = ("T", 1e12) if flops_per_s >= 1e12 else ("G", 1e9) if flops_per_s >= 1e8 else ("M", 1e6)
    return f"{number(flops_per_s / size)} {prefix}FLOP/s"


def run_part(name: str) -> str:
    return {"start_up": "start-up", "stallwatch": "StallWatch"}.get(name, name.replace("_", " "))


def saving_together(results: Results) -> tuple[str, str] | None:
    """The joint saving, and what it is of. Only where it covers several warnings: it is for the first stage alone."""
    joint = results.saving_if_all_fixed
    priced = [each for each in results.findings if each.severity == "warning" and each.expected_saving]
    if not joint or len(priced) < 2 or any(each.loop not in results.first_stage for each in priced):
        return None
    return percent(joint), "them all" if joint_covers_all(results) else f"the {len(priced)} warnings with an estimate"


def joint_covers_all(results: Results) -> bool:
    """It counts neither a warning's ceiling nor an opportunity's estimate, and either may be larger."""
    joint = (results.saving_if_all_fixed or 0) + 1e-9
    offered = (each for each in results.findings if is_offered(each) and each.loop in results.first_stage)
    return all(
        ((each.saving if each.severity == "warning" else each.expected_saving) or 0) <= joint for each in offered
    )


def together(results: Results) -> str:
    joint = saving_together(results)
    return f"Fixing {joint[1]} would cut the run's time by {joint[0]}." if joint else ""


def communication(loop: Loop) -> str:
    ms = loop.exposed_communication_ms
    share = f", or {percent(ms / loop.step_ms)} of it" if ms and loop.step_ms else ""
    return f"Communication that nothing overlaps: {duration(ms)} a step{share}." if ms else ""


def latency(loop: Loop) -> str:
    """For a loop that doesn't train."""
    if loop.breakdown_ms.get("backward") or not loop.latency_ms or loop.steps <= 2:
        return ""
    return "Latency: " + ", ".join(f"{key} {duration(ms)}" for key, ms in loop.latency_ms.items())


def compute_row(row: ComputeRow) -> str:
    facts = [row.file and f"{file_name(row.file)}:{row.line}", row.flops_per_s and speed(row.flops_per_s)]
    return f"{row.name} {row.share:.0%}" + (f" ({', '.join(map(str, filter(None, facts)))})" if any(facts) else "")


def wrapped(text: str, indent: int, later: int | None = None) -> list[str]:
    first, rest = " " * indent, " " * (indent if later is None else later)
    wrapper = textwrap.TextWrapper(WIDTH, first, rest, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(plain(text))

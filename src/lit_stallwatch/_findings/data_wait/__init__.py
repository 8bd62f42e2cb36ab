"""The device, or a CPU job's loop, waits for the data loader."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from lit_stallwatch._evidence.batch_profile import BatchProfile
from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.fetch_times import FetchTimes
from lit_stallwatch._evidence.spots import total_ms
from lit_stallwatch._evidence.stall_groups import NEGLIGIBLE
from lit_stallwatch._findings.data_wait.lines import advise_line, describe_batch
from lit_stallwatch._findings.data_wait.remedy import advise, choose_remedy
from lit_stallwatch._findings.data_wait.shared_workers import with_shared_workers
from lit_stallwatch._findings.rule import Replayed, Rule
from lit_stallwatch._fixes.estimate import large_enough
from lit_stallwatch._fixes.loader.dataset_state import against_more_workers, waits_only_at_first, with_states
from lit_stallwatch._fixes.sampled_sites import sites_of
from lit_stallwatch._model.journal import LoopEntry
from lit_stallwatch._model.report import Finding
from lit_stallwatch._model.steps import Part
from lit_stallwatch._replay.changes import AS_IT_IS, READY_FETCHES, BatchesEvery, ShortenHost
from lit_stallwatch._replay.diagram import draw
from lit_stallwatch._statistics import long_events
from lit_stallwatch._words import duration, percent

_LESSON = (
    "Python only hands work to the GPU, which runs it later. While Python loads a batch, the GPU gets on with what it "
    "has been given. When that runs out, it stands idle."
)


def find(evidence: Evidence) -> Iterator[Finding | Replayed]:
    fetches, entry = evidence.fetches, evidence.times.entry
    replay, groups = evidence.traced.replay, evidence.traced.groups
    saved_ms, timeline = fetches.exposed_ms - fetches.ready_ms, None
    if not large_enough(saved_ms, fetches.step_ms):
        return
    who = "The GPU" if entry.device_clock or entry.device not in ("", "cpu") else "The loop"
    message = _what_happens(fetches, entry, who)
    burst_ms = _bursts_cost_ms(evidence)
    if replay:
        # Where syncs are the main reason that a fetch shows, that time is theirs, and the loader has only the rest.
        after = groups.all_removed if groups.expose_fetch else AS_IT_IS
        saved_ms = replay.gain_ms(after | READY_FETCHES, after) * evidence.window_share + burst_ms
        if saved_ms < NEGLIGIBLE * replay.step_ms():
            return
        fetch = next((index for index, action in enumerate(replay.graph.actions) if action.part == Part.DATA_WAIT), 0)
        timeline = draw(replay, after | READY_FETCHES, fetch, after)
        if after:
            message += (
                " Part of that wait is a sync's doing, so this saving is what is left once that is fixed. "
                f"Alone it would be {percent(replay.gain_ms(READY_FETCHES) / replay.step_ms())} of a step."
            )
    fix, changes, advised = advise(fetches, entry, evidence.journal.header.cores if evidence.journal else 1, saved_ms)
    finding = Finding(
        kind="data_wait",
        saved_ms=saved_ms,
        basis=evidence.traced.basis if replay else "measured",
        title=f"{who} waits for the data loader",
        message=message,
        why=f"{who} waits {duration(fetches.exposed_ms)} a step for its next batch.",
        fix=fix,
        changes=changes,
        advised=advised,
        timeline=timeline,
    )
    found = Replayed(finding, READY_FETCHES, burst_ms, is_of_all_steps=True)
    profile = evidence.sampled.batches
    for each in _with_causes(evidence, profile, found) if profile and profile.spots else [found]:
        safe = _without_harmful_workers(evidence, with_shared_workers(evidence, each))
        yield safe if replay else safe.finding


def _without_harmful_workers(evidence: Evidence, found: Replayed) -> Replayed:
    """What is left to do then takes new code, so its saving is only a ceiling."""
    finding = found.finding
    if not ("num_workers" in finding.advised or (finding.kind == "data_wait" and not evidence.times.entry.loader)):
        return found
    if states := against_more_workers(evidence):
        verdict = f"Don't add {'more ' if evidence.times.entry.workers else ''}workers yet"
        finding = with_states(finding, states, verdict)
    elif waits_only_at_first(evidence):
        fix = "Only the first epoch waits, as it does where a cache fills. Fill that ahead of time."
        finding = replace(finding, basis="bound", fix=fix, changes="nothing", advised={}, timeline=None)
    else:
        return found
    return Replayed(finding, is_of_all_steps=True)


def _bursts_cost_ms(evidence: Evidence) -> float:
    """What the replay's calm steps leave out.

    Where workers set the pace, that is all the rest of the measured step. It includes the GPU's slow start after each
    wait, and doesn't depend on which of the waits were long enough to count as bursts.
    """
    fetches, times, replay = evidence.fetches, evidence.times, evidence.traced.replay
    fits_the_run = evidence.journal and evidence.traced.basis == "replay" and times.slower_from is None
    if not (replay and fits_the_run and fetches.starved and fetches.burst_ms):
        return fetches.burst_ms
    others_ms = np.delete(times.base[times.steady], [Part.DATA_WAIT, Part.CHECKPOINT], axis=1).sum(axis=1)
    usual_ms = float(others_ms[~long_events(others_ms, others_ms)].mean())
    return max(fetches.exposed_ms + usual_ms - replay.step_ms(), 0.0)


def _with_causes(evidence: Evidence, profile: BatchProfile, found: Replayed) -> Iterator[Replayed]:
    """Adds the lines, and lowers the saving from the whole wait to what the advice gains."""
    finding, step_ms, replay = found.finding, evidence.fetches.step_ms, evidence.traced.replay
    ready_ms = uncrowded_ms = step_ms - (finding.saved_ms or 0)
    own_core = AS_IT_IS
    if replay and profile.loop_crowding > 1:
        own_core = frozenset({ShortenHost((1 - 1 / profile.loop_crowding,) * len(replay.graph.actions))})
        uncrowded_ms -= replay.gain_ms(READY_FETCHES | own_core, READY_FETCHES)
    elif not replay:
        uncrowded_ms /= profile.loop_crowding
    remedy = choose_remedy(evidence, profile, ready_ms, uncrowded_ms)
    scale = min(_longest_batches_ms(evidence, profile) / max(total_ms(profile.spots), 1e-9), 1)
    spots = [spot.scaled(scale) for spot in profile.spots]
    batch = describe_batch(spots, profile)
    finding = replace(
        finding,
        sites=sites_of(spots, lambda spot: advise_line(spot, profile)),
        message=" ".join(filter(None, [finding.message, *batch, remedy.cause])),
        why=" ".join(batch if spots[0].stack.image_size else batch[:1]),  # the log has just shown that part
        fix=remedy.fix,
        changes=remedy.changes,
        advised=remedy.advised,
    )
    if remedy.step_ms is None or remedy.mistake:
        yield Replayed(replace(finding, basis="bound"), is_of_all_steps=True)
    if remedy.mistake:
        finding = replace(remedy.mistake, saved_ms=finding.saved_ms, basis=finding.basis)
    if remedy.step_ms is not None:
        changes = found.changes | {BatchesEvery(remedy.batches_ms)} | (own_core if remedy.mistake else AS_IT_IS)
        timeline = finding.timeline if remedy.batches_ms <= ready_ms * (1 + 10 * NEGLIGIBLE) else None  # it has no wait
        finding = replace(finding, saved_ms=max(step_ms - remedy.step_ms, 0.0), timeline=timeline)
        yield found._replace(finding=finding, changes=changes)
    elif remedy.mistake:
        saved_ms = min(step_ms - ready_ms, step_ms * (1 - 1 / profile.threads))
        yield Replayed(replace(finding, basis="bound", saved_ms=saved_ms), is_of_all_steps=True)


def _longest_batches_ms(evidence: Evidence, profile: BatchProfile) -> float:
    """Being sampled can double the time of a worker that makes many tiny calls. A steady run shows the true limit."""
    fetches, workers = evidence.fetches, evidence.times.entry.workers
    if profile.is_loops_part:
        return fetches.host_ms
    if not (workers and profile.for_workers) or evidence.times.slower_from or fetches.come_in_bursts(workers):
        return math.inf
    return workers * fetches.step_ms + total_ms(profile.in_loop)


def _what_happens(fetches: FetchTimes, entry: LoopEntry, who: str) -> str:
    message = f"{who} waits {duration(fetches.exposed_ms)} a step for data."
    if (hidden := fetches.host_ms - fetches.exposed_ms) > 0.05 * fetches.host_ms:
        message += (
            f" A fetch takes {duration(fetches.host_ms)}, and the GPU is still busy for {duration(hidden)} of that."
        )
    if fetches.come_in_bursts(entry.workers):
        message += (
            f" The wait comes in bursts: one step in {1 / fetches.burst_share:.0f} waits about "
            f"{duration(fetches.burst_ms / fetches.burst_share)}."
        )
    return message


RULE = Rule(("data_wait",), find, "data_bound", part=Part.DATA_WAIT, lesson=_LESSON)

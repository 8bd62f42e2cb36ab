"""Chooses among fixes in a running job. It switches them all on, and takes out each that the others do as well without.

A job is held by its loader, its launches and its kernels in turn, so a fix alone often shows nothing. The model's fixes
are chosen on batches that are ready, and the loader is then made to keep up.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from lit_stallwatch._judge.failures import TrialFailed
from lit_stallwatch._judge.live_judge import LiveForm, LiveJudge, Turns
from lit_stallwatch._tune.candidates import Candidate
from lit_stallwatch._tune.found import why_no_gain

WORKERS, _PINNING = "num_workers", "pin_memory"
_SPARE_WORKERS = 1.5  # times as many as would only just keep up, as they share cores and stall now and then
_LOADER_BOUND = 1.2  # times the step with ready batches. The model's fixes then needn't make it faster than that


class Verdict(NamedTuple):
    candidate: Candidate
    turns: Turns | None  # without it and with it, beside the others. None if it failed
    why_dropped: str = ""


class Together:
    """`workers` are those that the loader has, or None where there is no loader."""

    def __init__(self, judge: LiveJudge, workers: int | None) -> None:
        self._judge, self._workers = judge, workers
        self._on: list[Candidate] = []
        self.verdicts: dict[Candidate, Verdict] = {}  # which stay if the time runs out
        self.step_ms = math.inf  # with those that are kept

    def choose(self, offered: list[Candidate], unwritten: list[Candidate]) -> None:
        """The `unwritten` are only timed, each on top of those kept. Raises `TrialFailed` if no one fix is to blame."""
        self.step_ms = self._judge.try_out(self._form([]))
        workers = next((each for each in offered if each.has(WORKERS)), None)
        for candidate in sorted((each for each in offered if each is not workers), key=lambda each: each.intrusion):
            self._switch_on(candidate)
        self._take_out_the_needless()
        self._part_those_that_clash()
        ready_ms = self.step_ms
        if self._workers is not None:
            self._keep_up(workers)
            if self.step_ms > _LOADER_BOUND * ready_ms:
                self._take_out_those_that_wait(self.step_ms / _LOADER_BOUND)
        for candidate in unwritten:
            if self._switch_on(candidate, is_ready=False):
                self._judge_one(candidate, self._judge.compare(*self._forms(candidate, is_ready=False)))
                self._on.remove(candidate)

    def _switch_on(self, candidate: Candidate, *, is_ready: bool = True) -> bool:
        """One at a time, so that a failure shows its cause."""
        try:
            self._judge.try_out(self._form([*self._on, candidate], is_ready=is_ready))
        except TrialFailed as failure:
            self.verdicts[candidate] = Verdict(candidate, None, f"it {failure}")
            return False
        self._on.append(candidate)
        return True

    def _take_out_the_needless(self) -> None:
        """The most intrusive first, so that of two which do the same the other stays."""
        for candidate in reversed(self._of_the_model()):
            self._keep_if_needed(candidate, is_ready=True)

    def _part_those_that_clash(self) -> None:
        by_gain = sorted(self._of_the_model(), key=lambda each: -self._turns(each).saving)
        for number, candidate in enumerate(by_gain):
            if other := next((it for it in by_gain[:number] if it in self._on and it.clashes_with(candidate)), None):
                self._drop(candidate, f"it isn't safe together with {other.title}, which gains more")

    def _keep_up(self, most: Candidate | None) -> None:
        """`most` has as many workers as there is room for."""
        waiting = self._judge.compare(self._form(self._on, is_ready=False), self._form(self._on))
        self.step_ms = waiting.before_ms
        if most and waiting.is_faster:
            has, room = self._workers or 0, int(most.finding.advised[WORKERS])
            needed = math.ceil(_SPARE_WORKERS * max(has, 1) * waiting.before_ms / waiting.after_ms)
            if self._switch_on(workers := most.advising(num_workers=min(needed, room)), is_ready=False):
                self._keep_if_needed(workers, is_ready=False)
        for pinning in [each for each in self._on if each.has(_PINNING)]:
            self._keep_if_needed(pinning, is_ready=False)

    def _take_out_those_that_wait(self, enough_ms: float) -> None:
        for candidate in reversed(self._of_the_model()):
            if self._turns(candidate).before_ms < enough_ms:
                if self._judge.compare(*self._forms(candidate, is_ready=True)).before_ms < enough_ms:
                    self._drop(candidate, "the loader would not keep up with it")

    def _keep_if_needed(self, candidate: Candidate, *, is_ready: bool) -> None:
        turns = self._judge.compare(*self._forms(candidate, is_ready=is_ready))
        self.step_ms = turns.after_ms if turns.is_faster else turns.before_ms
        self._judge_one(candidate, turns)
        if not turns.is_faster:
            self._on.remove(candidate)

    def _judge_one(self, candidate: Candidate, turns: Turns) -> None:
        self.verdicts[candidate] = Verdict(candidate, turns, "" if turns.is_faster else why_no_gain(turns.saving))

    def _drop(self, candidate: Candidate, why: str) -> None:
        self._on.remove(candidate)
        self.verdicts[candidate] = Verdict(candidate, self._turns(candidate), why)

    def _turns(self, candidate: Candidate) -> Turns:
        return self.verdicts[candidate].turns or Turns()

    def _of_the_model(self) -> list[Candidate]:
        return [each for each in self._on if not (each.has(WORKERS) or each.has(_PINNING))]

    def _forms(self, candidate: Candidate, *, is_ready: bool) -> tuple[LiveForm, LiveForm]:
        """Without it, and with it."""
        others = [each for each in self._on if each is not candidate]
        return self._form(others, is_ready=is_ready), self._form([*others, candidate], is_ready=is_ready)

    def _form(self, candidates: Iterable[Candidate], *, is_ready: bool = True) -> LiveForm:
        values = {fix.name: each.finding.advised for each in candidates for fix in each.fixes}
        workers = int(values[WORKERS][WORKERS]) if WORKERS in values else self._workers
        return LiveForm(values, None if is_ready else workers)

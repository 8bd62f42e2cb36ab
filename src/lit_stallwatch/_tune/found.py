"""What a search has found so far."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from lit_stallwatch._judge.timing import LEAST_GAIN, Timing
from lit_stallwatch._judge.trials import Measured
from lit_stallwatch._model.tuning import Trial
from lit_stallwatch._script.trial.record import Stage
from lit_stallwatch._tune.candidates import Candidate
from lit_stallwatch._tune.draft import Draft

_CLEAR_LOSS = 0.1  # a trial ends as soon as it can show no gain, so a smaller one may be noise


@dataclass(frozen=True, kw_only=True)
class Best(Draft):
    """A draft that trains the same, and has passed its rehearsal."""

    run: Measured
    checked: list[str] = field(default_factory=list)
    rehearsed: frozenset[Stage] = frozenset()


@dataclass
class Found:
    script: list[str]
    original: Best
    best: Best
    trials: dict[Candidate, Trial] = field(default_factory=dict)  # one that is kept counts only once it is in `best`
    fresh: Timing = field(default_factory=Timing)  # of the original and the best, after the trials
    rehearsal: Measured | None = None  # of the original
    longer_run: Measured | None = None  # of the original, once a trial has failed
    once_ms: dict[Candidate, float] = field(default_factory=dict)  # in its first run: later ones find a cache
    stops: list[BaseException] = field(default_factory=list)  # that ended the trials or the fresh runs early
    notes: list[str] = field(default_factory=list)

    @property
    def compiling_ms(self) -> float:
        return sum(self.once_ms.get(each, 0) for each in self.best.fixes)

    def note_cost(self, candidate: Candidate, once_ms: float, pays_after_steps: int) -> None:
        self.once_ms[candidate] = once_ms
        self.trials[candidate] = replace(self.trials[candidate], pays_after_steps=pays_after_steps)

    def drop(self, candidate: Candidate, why: str) -> None:
        self.trials[candidate] = replace(self.trials[candidate], kept=False, why=why)

    def note_trial(
        self, candidate: Candidate, saving: float | None, step_ms: float | None, why: str, *, pays: bool
    ) -> Trial:
        """It takes the place of an earlier trial that has dropped the same fix."""
        change = candidate.change_of(candidate.found_in.variant)
        alone = Draft(variant=candidate.found_in.variant).plus(candidate)
        words = " ".join(fix.words_for(candidate.finding) for fix in candidate.fixes) or candidate.finding.fix
        to_set = (change.to_set if change else words) if pays else None
        if to_set:
            why += f", but a patch can't make this change, and its training was not checked. {to_set}"
        self.trials = {each: its for each, its in self.trials.items() if its.kept or each.kind != candidate.kind}
        self.trials[candidate] = Trial(
            title=candidate.title,
            changes=candidate.changes,
            predicted=candidate.predicted,
            measured=saving,
            step_ms=step_ms,
            kept=pays and not to_set,
            why=why,
            place=alone.written[candidate].place if alone else None,
            to_set=to_set,
        )
        return self.trials[candidate]


def why_no_gain(saving: float) -> str:
    if saving < -_CLEAR_LOSS:
        return "it is slower"
    return "no gain beyond the noise" if saving > LEAST_GAIN else "no gain"

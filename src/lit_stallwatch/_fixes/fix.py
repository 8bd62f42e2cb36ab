"""What every fix has. `Setting`, `LoaderSetting` and `SyncEdit` fill in what their kind shares.

Analysing a file imports no torch, so `switch_on` imports it itself.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._evidence.user_code import Rewritten, UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.report import Basis, Effect, Finding, Results, Site
from lit_stallwatch._replay.changes import Changes
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches

Advised = dict[str, bool | int]  # the values that a fix names, such as {"num_workers": 4}
IMPORTS_US = "the patch imports lit_stallwatch, so install that wherever the script runs"


@dataclass(frozen=True, slots=True)
class Offer:
    """A fix applies to a job."""

    why: str
    saved_ms: float | None  # in each step. None for a cost that fades
    basis: Basis = "rough"
    title: str | None = None  # by default, the setting's name
    advice: Advice | None = None  # in place of the fix's usual one
    advised: Advised = field(default_factory=dict)
    sites: list[Site] | None = None  # by default, they are looked for in the source
    replayed: Changes | None = None  # what it does to the replay, if it counts in the saving with everything fixed


class Fix:
    name: str  # a finding gives it as its `subject`, or as a key of its `advised`
    advice: Advice
    label: str | None = None  # in the result of `tune`. By default, its finding's title
    caution: str | None = None  # what a trial can't show, for whoever applies the patch
    intrusion = 0  # how much it asks of the user, or may disturb. Of fixes that pay alike, the least intrusive is kept
    leaves_the_model_alone = False  # so it can be switched while graphs stay as they are
    fades = False  # it saves only at the first batch of each shape, which a live trial doesn't time
    compiles = False  # so it is slow to try, and comes last

    @property
    def changes(self) -> Effect | None:
        return self.advice.changes

    def offer(self, evidence: Evidence) -> Offer | None:
        """Whether it applies, in what words, and what it saves. None too where another finding has priced the cause."""
        return None

    def rewrite(self, code: UserCode, location: CallSite) -> Rewritten | None:
        """Its edit at a sync that has been given this fix's `advice`."""
        return None

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """Those of a run that ask `tune` for this fix. Fixes that return the very same finding are tried together."""
        its_own = ("setting", self.name), ("wasted_work", self.name)
        return (each for each in results.findings if self.name in each.advised or (each.kind, each.subject) in its_own)

    def on_the_chance(self, evidence: Evidence) -> Finding | None:
        """What `tune` tries live though no finding asks for it, as it may pay only together with other fixes."""
        return None

    def clashes_with(self, project: Project) -> tuple[str, ...]:
        """The names of fixes that can't be in one patch with it."""
        return ()

    def label_for(self, finding: Finding) -> str:
        return self.label or finding.title

    def words_for(self, finding: Finding) -> str:
        """What a person must do, where it pays and `write` gives nothing."""
        return finding.fix

    def write(self, project: Project, finding: Finding) -> Change | None:
        """For `tune`, where the finding has no drop-in to paste. It can go further than one, as a trial checks it."""
        return None

    def why_not_written(self, project: Project, finding: Finding) -> str | None:
        """Where `write` gives nothing for a reason that the user should know."""
        return None

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        """Switches the fix on in a running job, and leaves in `undo` what puts it back.

        A fix that needs a fresh process doesn't have it.
        """
        raise NotImplementedError(f"{self.name} needs a fresh process")

    def is_warming_up(self) -> bool:
        """In a running job: whether it has slowed a step since this was last asked, as it does only at first."""
        return False

    @property
    def needs_fresh_process(self) -> bool:
        return type(self).switch_on is Fix.switch_on

    @contextmanager
    def applied(self, job: LiveJob, advised: Advised) -> Iterator[None]:
        with Patches() as undo:
            self.switch_on(job, advised, undo)
            yield

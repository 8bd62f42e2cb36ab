"""Giving torch as many threads as there are free cores."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.estimate import (
    large_enough,
)
from lit_stallwatch._fixes.fix import Advised, Offer
from lit_stallwatch._fixes.settings.setting import Kind, Line, Setting
from lit_stallwatch._fixes.settings.setup import Setup
from lit_stallwatch._model.report import Finding, Results
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.project import Project
from lit_stallwatch._source.tree import (
    positional,
)
from lit_stallwatch._torch.live_job import LiveJob
from lit_stallwatch._torch.patches import Patches
from lit_stallwatch._words import counted

_PARALLEL_OPERATOR_US = 1000.0  # an operator this long has the work to keep several threads busy
_MIN_CORES_PER_THREAD = 4  # with fewer, the other cores may well be meant for another job


class Threads(Setting):
    name = "threads"
    kind = Kind.MISTAKE
    advice = Advice("torch's threads", "Call torch.set_num_threads({}) before training.", "numerics")

    def offer(self, evidence: Evidence) -> Offer | None:
        compute, loop = evidence.compute, evidence.times
        if compute.on_gpu or not compute.settings:
            return None
        threads, cores = compute.settings.threads, int(compute.settings.cores)
        free = max(cores - loop.entry.workers, 1)
        if threads > cores:
            saved_ms = min(compute.total_ms, loop.step_ms) * (1 - cores / threads)
            title = "torch runs more threads than there are cores"
            effect = "They wait for each other at the end of each operator."
        elif free >= _MIN_CORES_PER_THREAD * threads:
            long_us = sum(piece.us for _, piece in compute.pieces() if piece.us > _PARALLEL_OPERATOR_US)
            saved_ms = min(compute.per_step_ms(long_us), loop.step_ms) * (1 - threads / free)
            title, effect = "torch uses few of the cores", "torchrun sets OMP_NUM_THREADS=1 unless that is given."
        else:
            return None
        why = f"It has {counted(threads, 'thread')}, and this process {counted(cores, 'core')}. {effect}"
        advice = replace(self.advice, fix=self.advice.fix.format(free))
        offer = Offer(why, saved_ms, "bound", title, advice, {self.name: free})
        return offer if large_enough(saved_ms, loop.step_ms) else None

    def lines(self, setup: Setup) -> Iterator[Line]:
        return map(Line, setup.sources.calls_to("set_num_threads"))

    def findings_to_try(self, results: Results, project: Project) -> Iterable[Finding]:
        """Not one about the threads of a loader's workers, which has the same subject."""
        return (each for each in results.findings if self.name in each.advised)

    def label_for(self, finding: Finding) -> str:
        return f"torch.set_num_threads({finding.advised[self.name]})"

    def write(self, project: Project, finding: Finding) -> Change | None:
        if calls := project.sources.calls_to("set_num_threads"):
            given = positional(calls[0].node) if len(calls) == 1 else []
            return project.replace_value(calls[0], given[0], finding.advised[self.name]) if given else None
        path, _ = project.layout.loop or project.layout.backward or ("", 0)
        if not ((tree := project.sources.tree_of(path)) and (imports := tree.last_import_with_torch())):
            return None
        return Change.of(path, tree.line_after(imports, self.label_for(finding)))

    def switch_on(self, job: LiveJob, advised: Advised, undo: Patches) -> None:
        import torch

        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(advised[self.name])

"""How a job is set up, which decides whether a setting is safe for it. A trace file shows only its operators."""

from collections import defaultdict
from dataclasses import dataclass, field

from lit_stallwatch._evidence.evidence import Evidence
from lit_stallwatch._model.journal import LoopEntry, TrainerFacts
from lit_stallwatch._model.settings import OptimizerFacts, Settings, SettingSources
from lit_stallwatch._source.sources import Sources


@dataclass(frozen=True, slots=True)
class Setup:
    sources: Sources
    loop: LoopEntry
    settings: Settings | None = None
    ran: dict[str, set[int]] = field(default_factory=dict)  # the lines that were seen to run, by file
    optimizer: str = ""  # the name of its class
    on_gpu: bool = False
    has_bfloat16: bool = True  # and so TF32
    is_compiled: bool = False
    autocast: bool = False
    operators: set[str] = field(default_factory=set)
    with_gradients: set[str] = field(default_factory=set)  # those of the operators whose inputs come from the weights
    adds_to_gradients: bool = False  # a backward pass found gradients there already

    @property
    def framework(self) -> str | None:
        return self.loop.framework

    @property
    def trainer(self) -> TrainerFacts:
        return self.loop.trainer or TrainerFacts()

    @property
    def optimizers(self) -> tuple[OptimizerFacts, ...]:
        return (self.settings and self.settings.optimizers) or ()

    @property
    def may_resume(self) -> bool:
        has_resumed = any(each.made_fused and not each.is_fused for each in self.optimizers)
        return has_resumed or self.trainer.may_resume or self.sources.may_resume

    @property
    def may_clip(self) -> bool:
        """Through Lightning or Fabric."""
        return self.trainer.clips or self.sources.clips_through_lightning


def setup_of(evidence: Evidence) -> Setup:
    compute, entries = evidence.compute, evidence.journal.entries(SettingSources) if evidence.journal else []
    files = {file: text for entry in entries for file, text in entry.files.items()}
    ran: dict[str, set[int]] = defaultdict(set)
    for line in {line for stack in {each.stack for each in evidence.sampled.samples} for line in stack.lines}:
        ran[line.file].add(line.number)
    inner = [(operator.name, piece.name) for operator, piece in compute.pieces()]
    return Setup(
        Sources(files, complete=any(entry.complete for entry in entries)),
        evidence.times.entry,
        compute.settings,
        dict(ran),
        compute.optimizer or "",
        on_gpu=compute.on_gpu,
        has_bfloat16=not compute.speeds or compute.speeds.has_bfloat16,
        is_compiled=compute.is_compiled,
        autocast=compute.calls.autocast,
        operators={name for pair in inner for name in pair},
        with_gradients={each.name for each in compute.operators if each.has_backward},
        adds_to_gradients=any(outer.endswith("AccumulateGrad") and name == "aten::add_" for outer, name in inner),
    )

"""What `tune` asks of a trial's process, and what that tells it beyond its report."""

from enum import Enum

from msgspec import Struct

from lit_stallwatch._model.script_layout import Layout

FILE = "record.msgpack"  # in the scratch folder
ERROR, PASSED = "error", "passed"  # marks: of the exception that ended the training, and of a rehearsal's stages
SEEDED_BATCHES = 16  # a choice: more than the checks need, and so few that seeding doesn't show in the step time


class Stage(str, Enum):
    """What a rehearsal may pass through."""

    EPOCH_END = "the end of an epoch"
    VALIDATION = "a validation"
    CHECKPOINT = "the script's checkpoint"
    RESUMING = "the script's own resuming"
    SAVING_STATE = "saving the state dicts"
    SAFETENSORS = "saving them with safetensors"
    LOADING_STATE = "loading the unpatched script's state dicts"


class Rehearsal(Struct, frozen=True):
    hurries: bool  # through epochs, validations and checkpoints
    loads_optimizers: bool  # and not only the model
    uses_safetensors: bool
    saves_state: bool = False  # for later rehearsals to load


class Plan(Struct, frozen=True):
    diagnoses: bool = True  # it gives findings. That slows its steps
    checks: bool = True  # it gives its `Behaviour`. So does that
    times_parts: bool = False  # of each step, even with no checks
    enough_s: float | None = None  # it stops sooner once its steps have taken this long
    until_update: bool = False  # or once an optimizer has stepped
    other_dropout: bool = False  # dropout is seeded in another way
    seeded_batches: int = SEEDED_BATCHES
    rehearsal: Rehearsal | None = None
    switched_on: dict[str, dict[str, bool | int]] = {}  # as in a `Variant`


class Behaviour(Struct):
    """What the training did, to be set against another run's."""

    indices: dict[str, list[int]] = {}  # for each pass over each loader, a checksum of each batch's indices
    batches: dict[int, list[float]] = {}  # for each loader, a checksum of the values in each of its first batches
    losses: list[float] = []
    # Of the optimizer's first step: a sample of the gradients, their norm, and that of the sampled weights' change.
    gradients: list[float] = []
    gradient_norm: float | None = None
    update_norm: float | None = None


class TrialRecord(Struct):
    folder: str  # of its report
    framework: str | None
    has_bfloat16: bool
    behaviour: Behaviour
    layout: Layout
    has_optimizer: bool = False
    batches_to_update: int | None = None  # that had been fetched when an optimizer first stepped
    speed_settings: dict[str, str] = {}  # that loading a checkpoint could undo, as they were at the end
    checkpoint: str | None = None  # the latest that the script wrote in a rehearsal
    planned_steps: int | None = None  # of the whole training, where a Trainer knows them
    peak_memory_bytes: int | None = None  # that torch has allocated on the GPU, or else that the process has held

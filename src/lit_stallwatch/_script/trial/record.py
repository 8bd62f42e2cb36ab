"""What `tune` asks of a trial's process, and what that tells it beyond its report."""

from enum import Enum

from msgspec import Struct

FILE = "record.msgpack"  # in the scratch folder
ERROR, PASSED = "error", "passed"  # marks: of the exception that ended the training, and of a rehearsal's stages
Place = tuple[str, int]  # a file's real path, and a line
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
    enough_s: float | None = None  # it stops sooner once its steps have taken this long
    until_update: bool = False  # or once an optimizer has stepped
    other_dropout: bool = False  # dropout is seeded in another way
    seeded_batches: int = SEEDED_BATCHES
    rehearsal: Rehearsal | None = None


class Flag(Struct, frozen=True):
    names: list[str]  # such as ["-j", "--workers"]
    takes_value: bool


class Behaviour(Struct):
    """What the training did, to be set against another run's."""

    indices: dict[str, list[int]] = {}  # for each pass over each loader, a checksum of each batch's indices
    batches: dict[int, list[float]] = {}  # for each loader, a checksum of the values in each of its first batches
    losses: list[float] = []
    # Of the optimizer's first step: a sample of the gradients, their norm, and that of the sampled weights' change.
    gradients: list[float] = []
    gradient_norm: float | None = None
    update_norm: float | None = None


class Caller(Struct, frozen=True):
    """One of the user's lines that led to the making of a DataLoader."""

    place: Place
    texts: dict[str, str] = {}  # the short strings among its local variables, such as {"split": "train"}
    dataset_names: list[str] = []  # the variables that held the loader's dataset


class Layout(Struct):
    """Where things are in the user's source."""

    files: list[str] = []
    loop: Place | None = None  # inside the outermost loop that trains, or else at the call that does
    loaders: list[Place] = []  # where the training's DataLoader may have been made, the likeliest first
    made_beside: list[bool] = []  # for each loader that the first of those lines made, whether it is the training's
    loader_callers: list[list[Caller]] = []  # for each of those, innermost first
    dataset_classes: list[str] = []  # the names of its dataset's class and bases
    given_workers: int | None = None  # its `num_workers`, if that was given by keyword
    prefetched: int = 0  # the batches that its workers may make ahead
    model: str | None = None  # as the line that calls it names it, such as `self.net`
    model_is_torchs: bool = False  # its class is one of torch's own, such as `nn.Sequential`
    model_stack: list[Place] = []  # innermost first
    backward: Place | None = None
    flags: dict[str, Flag] = {}  # of argparse, by the name of the value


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

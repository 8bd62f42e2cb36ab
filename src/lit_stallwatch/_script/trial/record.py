"""What `tune` asks of a trial's process, and what that tells it beyond its report."""

from enum import Enum

from msgspec import Struct

from lit_stallwatch._model.script_layout import Layout, Place

FILE = "record.msgpack"  # in the scratch folder
BLOCK, STEP_MS = "block{}.msgpack", "step_ms{}.msgpack"  # there too, by number: asked of a live trial, and its answer
READY_BATCHES = 8
USUAL_WARM_UP_STEPS, MOST_WARM_UP_STEPS = 18, 60  # of graphs, where only a model's parts can be captured
AUTOGRAD_CACHE = "TORCHINDUCTOR_AUTOGRAD_CACHE"  # a variable that torch reads as it is imported
SwitchedOn = dict[str, dict[str, bool | int]]  # fixes by name, with their values
ERROR, PASSED = "error", "passed"  # marks: of the exception that ended the training, and of a rehearsal's stages
MUST_WAIT, WAITING, LET_GO = "must-wait", "waiting", "let-go"  # and those of the gate
WHOLE_STEP, DROPOUT = "", "dropout's rate"  # in `Step.settings`: in place of a parameter's name, and a key under that
TF32, COMPILING = "TF32", "compiling"
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, TF32: 2**-11}  # the relative error of one value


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
    folder: str = ""  # where that is


class Check(Struct, frozen=True):
    """How a run is made whose training is compared with another's."""

    is_original: bool = False  # it saves its first weights, for later runs to start from
    folder: str = ""  # where those are
    is_plain: bool = True  # in float32, with no autocast, TF32 or compiling
    kept_batches: int | None = None  # of each epoch, besides its last. 0 keeps all, and None enough for a few steps
    steps: int | None = None  # None for as many as it takes to get into a second epoch
    nudge: float = 0.0  # each weight is changed by up to this share, to learn what rounding does to this model
    other_start: bool = False  # other random numbers before training
    other_draws: bool = False  # and in batches and steps


class Block(Struct, frozen=True):
    """Some steps of a live trial."""

    fixes: SwitchedOn
    has_ready_batches: bool  # the same few again and again, so that it never waits for its loader
    warm_up_steps: int
    steps: int  # that are timed


class Plan(Struct, frozen=True):
    diagnoses: bool = True  # it gives findings. That slows its steps
    warms_up_slowly: bool = False  # so its window comes later
    checks: bool = True  # it notes its loaders, losses and optimizers. So does that
    times_parts: bool = False  # of each step, even with no checks
    is_timed: bool = False  # it gives the figure, so its batches' shapes are made to come twice
    prefetched_steps: int = 0  # whose batches workers made during start-up. A timed run leaves them out
    enough_s: float | None = None  # it stops sooner once its steps have taken this long
    until_update: bool = False  # or once an optimizer has stepped
    check: Check | None = None  # it gives its `Behaviour`, and is of no use for timing
    rehearsal: Rehearsal | None = None
    notes_imports: bool = False  # so that later runs can be spared them
    is_live: bool = False  # it runs each `Block` that it is asked for


class Sketch(Struct, frozen=True, array_like=True):
    """Enough of a tensor to tell how far it is from another."""

    size: float  # its norm
    direction: bytes  # a random projection, in float32
    rounding: float = 0.0  # the error that it has from being a difference of two larger tensors


class Step(Struct):
    """One update of the weights. Tensors go by the original's names for them."""

    draws: int = 0  # a checksum of how it drew random numbers
    settings: dict[str, dict[str, list[float]]] = {}  # of each parameter's optimizer, and of the `WHOLE_STEP`
    losses: list[float] = []
    gradients: dict[str, Sketch] = {}
    updates: dict[str, Sketch] = {}  # of parameters and buffers


class Epoch(Struct):
    """One pass over a loader that is trained on."""

    first_step: int = 0  # the number of steps before it
    samples: int = 0  # before it was shortened. 0 if they can't be listed
    batch_size: int = 0
    order: int = 0  # a checksum
    is_in_order: bool = False
    is_cut: bool = False
    first_values: float = 0.0  # the sum of its first batch
    repeats: bool | None = None  # whether that is as in the first epoch, where it has the same samples


class Length(Struct, frozen=True):
    """Of the whole training, as if no run were cut short and no epoch shortened."""

    planned_steps: int | None = None
    may_end_sooner: bool = False  # as by `break` or early stopping
    limits: dict[str, Place] = {}  # as in `LoopNest`
    epoch_steps: int | None = None
    validation_steps: int | None = None  # of all validations. A plain loop's are known only once one has begun

    @property
    def steps(self) -> int | None:
        return None if self.may_end_sooner else self.planned_steps


class Shapes(Struct, frozen=True):
    """Of the batches of a timed run, where they vary."""

    by_step: dict[int, int]  # each shape has a number
    first_pass: int  # the steps before any batch came again
    preparing: list[int] = []  # the steps in which graphs were being made, as they are for each size in its turn


class Behaviour(Struct):
    """What the training did, to be set against another run's."""

    steps: list[Step] = []
    epochs: list[Epoch] = []
    has_ended: bool = False  # by itself
    length: Length = Length()
    kept_batches: int = 0  # as in `Check`
    names: list[str] = []  # of its parameters and buffers
    drawn_otherwise: list[str] = []  # those whose first values were like the original's, and were replaced by those
    start_otherwise: list[str] = []  # those whose first values were not
    is_guessed: bool = False  # some of those were matched with the original's only by their order
    arithmetic: list[str] = []  # that the script asks for, such as "bfloat16" or `COMPILING`
    hides_calls: bool = False  # such as dropout's, as compiled code and CUDA graphs do
    weights_rounding: float = 0.0  # as in `ROUNDING`


class Footprint(Struct, frozen=True):
    """What a run on a GPU takes, so that others can be started beside it."""

    host_bytes: int
    gpu_bytes: int
    spare_gpu_bytes: int  # for all our runs


class TrialRecord(Struct):
    folder: str  # of its report
    framework: str | None
    has_bfloat16: bool
    behaviour: Behaviour
    layout: Layout
    first_losses: list[float] = []
    has_optimizer: bool = False
    has_updated: bool = False  # an optimizer has stepped
    speed_settings: dict[str, str] = {}  # that loading a checkpoint could undo, as they were at the end
    checkpoint: str | None = None  # the latest that the script wrote in a rehearsal
    length: Length = Length()
    shapes: Shapes | None = None
    epoch_start_ms: float | None = None  # what a timed run's first epoch took to give a batch
    peak_memory_bytes: int | None = None  # that torch has allocated on the GPU, or else that the process has held
    footprint: Footprint | None = None  # None where it must run alone
    module_files: dict[str, str] = {}  # of top-level modules, if it notes imports and is the script's only process

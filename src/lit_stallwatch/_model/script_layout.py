"""Where a trial has seen the script make its loader, call its model and read its flags."""

from msgspec import Struct, field

Place = tuple[str, int]  # a file's real path, and a line
ANY_KEYWORD = "**"


class Flag(Struct, frozen=True):
    names: list[str]  # such as ["-j", "--workers"]
    takes_value: bool
    takes_text: bool = True  # and not only numbers
    choices: list[str] | None = None

    def accepts(self, value: bool | int | str) -> bool:
        if not self.takes_value:
            return value is True
        return (self.takes_text or not isinstance(value, str)) and (not self.choices or str(value) in self.choices)


class Caller(Struct, frozen=True):
    """One of the user's lines that led to the making of a DataLoader."""

    place: Place
    texts: dict[str, str] = {}  # the short strings among its local variables, such as {"split": "train"}
    dataset_names: list[str] = []  # the variables that held the loader's dataset
    same_data_names: list[str] = []  # those that held any part of the same data, such as `self.validation`
    callee: str = ""  # the name of the function that the line called
    callee_takes: list[str] = field(default_factory=lambda: [ANY_KEYWORD])  # its parameters, in order, without `self`


class ModelName(Struct, frozen=True):
    place: Place  # one of the user's lines that led to the model's call
    text: str  # such as `self.net`. Outside a step, it may name a module that holds the model
    is_in_a_step: bool = False  # of a Trainer
    part: str = ""  # that leads from such a holder to the model, such as `.backbone`
    kind: str = ""  # the class of what it names, inside any DataParallel. Empty for one of torch's own
    has_own_to: bool = False  # its class has replaced that method, and may expect only a device


class Model(Struct):
    """An outermost module that a step calls."""

    stack: list[Place] = []  # of its first call, innermost first
    names: list[ModelName] = []  # likewise
    calls: list[tuple[Place, str]] = []  # each with the model's name there
    is_torchs: bool = False  # its class is one of torch's own, such as `nn.Sequential`
    has_convolutions: bool = False  # of images
    makes_a_cache: bool = False  # of keys and values
    has_text_model: bool = False  # of Hugging Face's
    gives_one_tensor: bool = False
    gives_own_objects: bool = False  # that hold tensors, and that torch can't take apart
    is_only_evaluated: bool = False  # even in a step, as a teacher is
    classes: list[str] = []  # the names of those of its modules, and of their bases


class MadeAt(Struct, frozen=True):
    place: Place
    names: list[str] = []  # the variables there that came to hold it


class Made(Struct, frozen=True):
    """An optimizer, or what takes a Trainer's settings."""

    kind: str  # the name of its class
    stack: list[MadeAt]  # the user's lines that led to its making, innermost first


class Layout(Struct):
    """Where things are in the user's source."""

    files: list[str] = []
    argv: list[str] = []  # the script's `sys.argv`
    configs: list[str] = []  # the files that it has read which may be configs
    loop: Place | None = None  # inside the outermost loop that trains, or else at the call that does
    loaders: list[Place] = []  # where the training's DataLoader may have been made, the likeliest first
    made_beside: list[bool] = []  # for each loader that the first of those lines made, whether it is the training's
    loader_callers: list[list[Caller]] = []  # for each of those, innermost first
    dataset_classes: list[str] = []  # the names of its dataset's class and bases
    loader_settings: dict[str, bool | int | None] = {}  # as it was made, such as {"num_workers": 0}
    given_keywords: list[str] = []  # those of them that it was given
    other_loaders: dict[str, list[str]] = {}  # by the class of their dataset, where that is another: their settings
    prefetched: int = 0  # the batches that its workers may make ahead
    models: list[Model] = []  # the largest first
    optimizers: list[Made] = []  # that have stepped
    trainers: list[Made] = []
    backward: Place | None = None
    flags: dict[str, Flag] = {}  # of argparse, by the name of the value

    @property
    def step_places(self) -> list[Place]:
        """The lines that lead to a model's call."""
        return [place for model in self.models for place in model.stack]

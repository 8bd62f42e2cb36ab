"""What the user's code does around a sync, and the edits that may be made there."""

from dataclasses import dataclass
from enum import Enum, auto

# Functions and methods, by what they do to a tensor.
READS = ("item", "float", "int", "bool", "tolist", "cpu", "numpy")
MOVES = ("to", "cuda", "type_as", "copy_")
FROM_DATA = ("tensor", "as_tensor", "new_tensor")


@dataclass(frozen=True, slots=True)
class Usage:
    """What the source shows about the expression that syncs. A field's comment gives code for which it is true."""

    call: str = ""  # the function that is called, or "index"
    assigned_to: bool = False  # x[i] = ...
    list_index: bool = False  # x[[0, 2]]
    rules_out_mask: bool = False  # x[:n], x[0] or x[i] = 0.5
    names_host: bool = False  # x.to("cpu")
    in_condition: bool = False
    checks_finite: bool = False  # if loss.isnan(): ...
    read_as_number: bool = False  # x.cpu().item()
    as_size: bool = False  # range(n), or x[:n]
    printed: bool = False
    beside_download: bool = False  # the file copies to the host with non_blocking=True


class Rewrite(Enum):
    KEEP_ON_DEVICE = auto()
    UPLOAD_IN_BACKGROUND = auto()
    MAKE_ON_DEVICE = auto()
    FILL_ELEMENT = auto()
    NO_PROGRESS_BAR = auto()
    LOG_A_TENSOR = auto()
    PIN_BATCHES = auto()

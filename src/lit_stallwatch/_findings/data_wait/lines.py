"""What to say about the lines that a batch's time goes to."""

import re
from dataclasses import replace

from lit_stallwatch._evidence.batch_profile import BatchProfile, LoaderPhase
from lit_stallwatch._evidence.spots import Spot, total_ms
from lit_stallwatch._fixes import slow_code
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.index_by_batch import IndexByBatch
from lit_stallwatch._fixes.sampled_sites import place_of
from lit_stallwatch._words import duration, percent

_SHRINKS = re.compile("Crop|Resize")
_CONVERTS = re.compile("^To|Convert|Normalize|Decode|Load|Read")  # these have their place in a pipeline
_LARGE_BATCH_BYTES = 1 << 20  # about a millisecond of copying. With less, the cost of each tensor is what counts
_COPYING = (LoaderPhase.PINNING.value, LoaderPhase.SENDING.value, LoaderPhase.RECEIVING.value)
_BY_STAGE: dict[str | None, Advice] = {
    LoaderPhase.TENSOR_ROWS.value: IndexByBatch.advice,
    LoaderPhase.COLLATE.value: slow_code.COLLATES,
    LoaderPhase.SAMPLER.value: slow_code.SAMPLES,
    LoaderPhase.OTHER.value: slow_code.HANDS_OVER,
    LoaderPhase.STARTING.value: slow_code.KEEP_THE_ITERATOR,
}


def advise_line(spot: Spot, profile: BatchProfile) -> Advice:
    stack = spot.stack
    if spot.name in _COPYING:
        is_large = profile.facts and profile.facts.batch_bytes >= _LARGE_BATCH_BYTES
        return slow_code.HANDS_OVER_MUCH if is_large else slow_code.HANDS_OVER
    if spot.name in _BY_STAGE:
        return _BY_STAGE[spot.name]
    if crop := _later_crop(spot):
        return replace(slow_code.BEFORE_THE_CROP, fix=slow_code.BEFORE_THE_CROP.fix.format(crop))
    functions = {line.function for line in stack.lines}
    tests = {
        slow_code.READS: spot.waiting_ms > spot.cpu_ms,
        slow_code.DECODES: (
            stack.calls("PIL") and "load" in functions and "PIL.ImageFile" in {each.module for each in stack.lines}
        )
        or re.search("imread|imdecode|decode_(image|jpeg|png)|read_image", (spot.line and spot.line.text) or ""),
        slow_code.TRANSFORM: stack.transform,
        slow_code.TABLE_ROWS: stack.calls("pandas")
        and functions & {"_getitem_axis", "_getitem_tuple", "_ixs", "_get_value"},
        slow_code.TOKENIZES: stack.tokenizes,
        slow_code.SAMPLES: "_next_index" in functions,
    }
    return next((advice for advice, applies in tests.items() if applies), slow_code.FOR_EACH_SAMPLE)


def describe_batch(spots: list[Spot], profile: BatchProfile) -> tuple[str, str]:
    """How long a step's batches take, and their largest part. `spots` are the profile's, fitted to the run."""
    whole_ms, cpu_ms, first = total_ms(spots), sum(spot.cpu_ms for spot in spots), spots[0]
    largest = f"The largest part is {name_of(first)}, with {percent(first.ms / whole_ms)}"
    if profile.is_loops_part:
        own = f"The loop's own part of fetching takes {duration(whole_ms)}."
        return f"{_of_workers(profile.in_time)} {own}", f"{largest}."
    per_step = profile.facts.per_step if profile.facts else 1
    words = f"A step's {per_step:.0f} batches take" if round(per_step) > 1 else "A batch takes"
    words += f" {duration(whole_ms)}"
    if first.name != LoaderPhase.STARTING.value:
        words += f": {percent(cpu_ms / whole_ms)} computing and {percent(1 - cpu_ms / whole_ms)} waiting"
    if size := first.stack.image_size:
        largest += f", on {size[0]}x{size[1]} images"
        largest += f" before {crop}" if (crop := _later_crop(first)) else ""
    return f"{words}.", f"{largest}."


def _of_workers(in_time: list[Spot]) -> str:
    if not (whole_ms := total_ms(in_time)):
        return "The workers' time is unknown, as there are no samples of it."
    share = percent(in_time[0].ms / whole_ms)
    return f"The workers keep up, with {duration(whole_ms)} of work for each step ({name_of(in_time[0])}: {share})."


def name_of(spot: Spot) -> str:
    return " at ".join(filter(None, [spot.name, place_of(spot.line) if spot.line else None]))


def _later_crop(spot: Spot) -> str | None:
    transform = spot.stack.transform
    if not transform or _SHRINKS.search(transform.name) or _CONVERTS.search(transform.name):
        return None
    before, after = transform.pipeline[: transform.position], transform.pipeline[transform.position + 1 :]
    return None if any("Crop" in name for name in before) else next(filter(_SHRINKS.search, after), None)

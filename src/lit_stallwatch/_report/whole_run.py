"""The whole run of two forms, as text."""

from lit_stallwatch._model.whole_run import WholeRun
from lit_stallwatch._words import counted, duration, listed

_PARTS = {
    "start_up": "start-up",
    "steps": "steps",
    "new_shapes": "the first batch of each shape",
    "epoch_starts": "starting epochs",
    "validation": "validation",
}
_NOTABLE_SHARE = 0.02  # of the longer run


def whole_run_text(whole: WholeRun) -> str:
    speed = {
        "faster": f"{whole.speed_up:.2f}x faster",
        "slower": f"{1 / whole.speed_up:.2f}x slower",
        "alike": "no clear change",
    }[whole.speed]
    parts = [
        f"{_PARTS[name]} {duration(before)} -> {duration(after)}"
        for name, (before, after) in whole.parts_ms.items()
        if max(before, after) >= _NOTABLE_SHARE * max(whole.before_ms, whole.after_ms)
    ]
    text = (
        f"The whole run of {counted(whole.steps, 'step')}, estimated: {duration(whole.before_ms)} -> "
        f"{duration(whole.after_ms)}, {speed}."
    )
    if len(parts) > 1:
        text += f" Of that: {', '.join(parts)}."
    if whole.unknown:
        unknown = ["any validation" if name == "validation" else _PARTS[name] for name in whole.unknown]
        text += f" Not timed, so left out: {listed(unknown)}."
    return text

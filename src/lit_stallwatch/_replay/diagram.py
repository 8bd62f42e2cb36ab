"""One step of a replay as two lanes, for drawing."""

from collections.abc import Iterable

from lit_stallwatch._model.report import Lanes, StepDiagram
from lit_stallwatch._model.steps import PART_KEYS
from lit_stallwatch._replay.changes import AS_IT_IS, Changes
from lit_stallwatch._replay.replay import Replay
from lit_stallwatch._replay.simulator import Moment

_SHARE_BEFORE_STALL_ENDS = 0.6  # of the picture
_MIN_VISIBLE_GAIN, _MIN_GAIN_FROM_OTHER_FIXES = 0.02, 0.03  # of a step
_WIDTH_PIXELS = 600
_MAX_BRIDGED_SHARE = 0.05  # of a span. Many tiny kernels with gaps between them must not look like a busy GPU


def draw(replay: Replay, changes: Changes, action: int, after: Changes = AS_IT_IS) -> StepDiagram | None:
    """The step around `action`, before and after `changes`, both from the same point of the host's work."""
    if replay.gain_ms(changes, after) <= _MIN_VISIBLE_GAIN * replay.step_ms(after):
        return None
    graph, now, fixed = replay.graph, replay.moments(after), replay.moments(changes)
    now_ms, fixed_ms = replay.step_ms(after), replay.step_ms(changes)
    start = now[action + len(graph.actions)].released - _SHARE_BEFORE_STALL_ENDS * now_ms * 1e3 if graph.looped else 0.0
    first = next(index for index, moment in enumerate(now) if moment.released >= start)
    return StepDiagram(
        _lanes(replay, now, max(start, now[first].began), now_ms, after, changes),
        _lanes(replay, fixed, fixed[first].began, fixed_ms, changes, changes),
        now_ms < (1 - _MIN_GAIN_FROM_OTHER_FIXES) * replay.step_ms(),
    )


def _lanes(
    replay: Replay, moments: list[Moment], start: float, step_ms: float, changes: Changes, fix: Changes
) -> Lanes:
    """The step with `changes` made. The waits that `fix` removes are the finding's own."""
    own = {change.stall for change in fix}
    actions, removed, host, device = replay.graph.actions, {change.stall for change in changes}, [], []
    for index, moment in enumerate(moments):
        action = actions[index % len(actions)]
        waits = action.wait and action.stall not in removed
        wait = "wait" if action.stall in own else "other_wait"
        host += [(moment.began, moment.issued, PART_KEYS[action.part])]
        host += [(moment.issued, moment.released, wait if waits else PART_KEYS[action.part])]
        if action.work:
            device.append((moment.work_start, moment.work_end, PART_KEYS[action.part]))
    return Lanes(step_ms, _merged(host, start, step_ms), _merged(sorted(device), start, step_ms))


def _merged(spans: Iterable[tuple[float, float, str]], start: float, step_ms: float) -> list[tuple[float, float, str]]:
    merged: list[tuple[float, float, str]] = []
    least, bridged = step_ms / _WIDTH_PIXELS, 0.0  # the gaps that the last span has taken in
    for began, ended, what in spans:
        a, b = max((began - start) / 1e3, 0), min((ended - start) / 1e3, step_ms)
        if b <= a:
            continue
        last = merged[-1] if merged else None
        gap = max(a - last[1], 0) if last else 0
        if last and last[2] == what and gap < least / 4 and bridged + gap <= _MAX_BRIDGED_SHARE * (b - last[0]):
            merged[-1], bridged = (last[0], max(b, last[1]), what), bridged + gap
        elif last and b - last[0] < least:  # too fine to draw: keep its length, not its place
            merged[-1] = (last[0], last[1] + b - a, last[2])
        else:
            merged.append((a, b, what))
            bridged = 0.0
    return [(round(a, 4), round(b, 4), what) for a, b, what in merged]

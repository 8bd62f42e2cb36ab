"""Decides which of a dataset's variables are state that matters to workers."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lit_stallwatch._model.samples import Line, State, StateKind
from lit_stallwatch._record.datasets.contents import Kind
from lit_stallwatch._record.datasets.fetch_code import FetchCode, Use
from lit_stallwatch._record.datasets.loop_code import LoopCode, When
from lit_stallwatch._record.datasets.reach import ENTRIES, NO_SETTING, Reach, Variable
from lit_stallwatch._record.datasets.syntax import name_of

_MIN_CACHE_BYTES = 1 << 20
_MAX_SETTINGS = 16  # a memo of more plain values than this is taken to hold samples
_HANDLES = {Kind.FILE, Kind.MAPPED, Kind.OWNER}
_MOVES_IN_A_FILE = {"seek", "read", "readline", "readinto", "readlines"}
_KINDS: dict[When, StateKind] = {When.BETWEEN_EPOCHS: "changed_between_epochs", When.IN_STEPS: "changed_in_steps"}
_TRAINERS_COUNTERS = {"current_epoch": When.BETWEEN_EPOCHS, "global_step": When.IN_STEPS}


@dataclass(slots=True)
class Observations:
    """Of one loader. Variables go by their names."""

    latest: Reach
    of_worker_init: Reach
    is_stream: bool
    open_at_first: set[str]  # the files that were open before it had fetched anything
    stack: list[Line] = field(default_factory=list)  # the user's lines at a fetch, innermost first
    in_fetches: Counter[str] = field(default_factory=Counter)  # how often each was seen to change
    in_steps: set[str] = field(default_factory=set)  # changed from the end of one fetch to the start of the next
    between_epochs: set[str] = field(default_factory=set)
    at_some_time: set[str] = field(default_factory=set)  # changed over many steps
    grown: set[str] = field(default_factory=set)
    has_written: bool | None = None  # a fetch has written to a file. None where that can't be seen
    gives_device_tensors: bool = False
    is_beside_the_loop: bool = False  # it is read on another thread, and `stack` is wherever the loop happened to be


class StateFinder:
    def __init__(self, seen: Observations, files: dict[str, str]) -> None:
        self._seen, self._reach = seen, seen.latest
        all_branches = FetchCode(self._reach, {})
        self._loop = LoopCode(self._reach, all_branches, seen.stack, files)
        self._init = FetchCode(seen.of_worker_init, {})
        self._variables = [each for (owner, _), each in self._reach.variables.items() if owner and _may_be_state(each)]
        self._loop_changes: dict[tuple[str, str], tuple[When, Line] | None] = {}
        for each in self._variables:
            if (each.name, each.scope) not in self._loop_changes and not _is_private(each):
                self._loop_changes[each.name, each.scope] = self._loop.change_of(each)
        self._code = FetchCode(self._reach, self._settings(all_branches))

    def states(self) -> list[State]:
        found = [*self._states_outside_variables()]
        for variable in self._variables:
            uses = self._code.uses(variable.name, variable.scope)
            if kind := self._kind_in_fetches(variable, uses):
                found.append(self._state(kind, variable, next((each for each in uses if each.write), None), uses))
            found += filter(None, [self._change_by_loop(variable, uses, is_explained=bool(kind))])
        found += [State(_KINDS[when], f"{name}()", line) for when, line, name in self._loop.library_setters()]
        if not self._loop.is_complete:
            found.append(State("unread_source", ""))
        return list({(each.kind, each.name): each for each in reversed(found)}.values())[::-1]

    def _settings(self, code: FetchCode) -> dict[str, object]:
        """The variables that have one plain value, which nothing changes."""
        values = defaultdict(set)
        for each in self._variables:
            is_changed = self._loop_changes.get((each.name, each.scope)) or each.name in self._seen.at_some_time
            is_written = any(use.write for use in code.all_uses(each.name, each.scope))
            values[each.name].add(NO_SETTING if is_changed or is_written else each.setting)
        return {name: its.pop() for name, its in values.items() if len(its) == 1 and NO_SETTING not in its}

    def _states_outside_variables(self) -> Iterator[State]:
        seen, code = self._seen, self._code
        asks = "get_worker_info" in self._reach.names | seen.of_worker_init.names
        if seen.is_stream and not (asks or self._reach.knows_workers):
            yield State("stream", "", code.entry("__iter__"))
        to_device = code.uses("cuda", "attribute")
        if seen.gives_device_tensors or any(each.call for each in to_device):
            moves = [*to_device, *code.uses("device"), *code.uses("to", "attribute")]
            yield State("device", "", moves[0].line if moves else code.entry(*ENTRIES))
        if seen.has_written is not False and (line := code.saves_to_disk()):
            yield State("disk_cache", "", line)
        if (uses := code.uses("lseek")) and not code.uses("open"):
            yield State("file", "The file descriptor", uses[0].line)
        for name, when in _TRAINERS_COUNTERS.items():
            if (uses := code.uses(name, "attribute")) and all(each.name != name for each in self._variables):
                yield State(_KINDS[when], ast.unparse(uses[0].node), uses[0].line)

    def _kind_in_fetches(self, variable: Variable, uses: list[Use]) -> StateKind | None:
        kinds, writes = variable.contents.kinds, [each for each in uses if each.write]
        if variable.knows_workers or any(each.write for each in self._init.uses(variable.name, variable.scope)):
            return None
        if not uses and self._code.all_uses(variable.name, variable.scope):
            return None  # its branch is switched off
        if writes and Kind.DATA not in kinds and all(map(self._code.asks_for_its_process, writes)):
            return None
        is_never_read = uses and all(each.write and not _result_is_used(each) for each in uses)  # as a log is
        if is_never_read or self._code.starts_afresh(uses):
            return "value" if self._loop.reads(variable) else None
        if Kind.GENERATOR in kinds or any(map(_makes_a_generator, writes)):
            return None if writes and all(map(_makes_an_unseeded_generator, writes)) else "generator"
        if Kind.FILE in kinds:
            return "file" if self._is_shared_file(variable, writes) else None
        if variable.of_library:
            return None
        if Kind.ON_DEVICE in kinds:
            return "device"
        if Kind.DISK_CACHE in kinds:
            return None if self._seen.has_written is False else "disk_cache"
        return "value" if Kind.ITERATOR in kinds else self._kind_of_change(variable, uses)

    def _is_shared_file(self, variable: Variable, writes: list[Use]) -> bool:
        names = self._reach.names
        if "fileno" in names and not names & _MOVES_IN_A_FILE:  # as for `os.pread`
            return False
        if writes and all(map(self._code.asks_for_its_process, writes)):
            return False
        # One that fetching opens is each worker's own, unless the loop's process has it open as they are forked. It
        # will have, where another part of the same dataset is fetched there.
        is_split = {"dataset", "indices"} <= {each.name for each in self._variables}
        return variable.name in self._seen.open_at_first or is_split

    def _kind_of_change(self, variable: Variable, uses: list[Use]) -> StateKind | None:
        name, contents, seen = variable.name, variable.contents, self._seen
        writes, is_large = [each for each in uses if each.write], contents.data_bytes >= _MIN_CACHE_BYTES
        if Kind.MEMO in contents.kinds:
            holds_samples = contents.items > 1 and Kind.DATA in contents.kinds
            return "cache" if is_large or holds_samples or contents.items > _MAX_SETTINGS else None
        is_unexplained = name in seen.at_some_time and not self._is_changed_by_loop(variable)
        if not (writes or seen.in_fetches[name] or is_unexplained):
            return None
        if writes and all(map(_sets_to_true, writes)):
            return None  # it notes that something has been set up
        if contents.kinds & _HANDLES and not contents.kinds - _HANDLES - {Kind.SHARED} and not contents.data_bytes:
            if Kind.OWNER not in contents.kinds or contents.items <= _MAX_SETTINGS:
                return None  # it opens files, or makes a few transforms, as they are needed
        hows = {each.write.how for each in writes if each.write}
        if hows <= {"replaces"} and seen.in_fetches[name] <= 1 and not is_unexplained:
            if all(map(self._code.runs_once, writes)) and (writes or not contents.items):
                return "cache" if is_large or contents.items > _MAX_SETTINGS else None
        is_cache = "changes" not in hows and (name in seen.grown or "stores" in hows or Kind.DATA in contents.kinds)
        if is_cache and hows == {"replaces"} and not (is_large or name in seen.grown):
            return "overwritten"
        return "cache" if is_cache else "value"

    def _is_changed_by_loop(self, variable: Variable) -> bool:
        name, seen = variable.name, self._seen
        return bool(self._loop_changes.get((name, variable.scope))) or name in seen.in_steps | seen.between_epochs

    def _change_by_loop(self, variable: Variable, uses: list[Use], *, is_explained: bool) -> State | None:
        name, seen = variable.name, self._seen
        if _is_private(variable) or variable.contents.kinds & {Kind.MEMO, Kind.GENERATOR, Kind.FILE}:
            return None
        when, line = self._loop_changes[name, variable.scope] or (When.NEVER, None)
        # Another loader may fetch from the same dataset between this one's fetches.
        is_changed_by_fetching = is_explained or (variable.of_library and name in seen.in_fetches)
        if not (is_changed_by_fetching or any(each.write for each in uses) or Kind.SHARED in variable.contents.kinds):
            if name in seen.in_steps:
                when = When.IN_STEPS
            elif name in seen.between_epochs:
                when = max(when, When.BETWEEN_EPOCHS)
        if not when:
            return None
        when = When.IN_STEPS if seen.is_beside_the_loop else when
        shown = ast.unparse(uses[0].node) if uses else name
        return State(_KINDS[when], shown, line or (uses[0].line if uses else self._code.entry(*ENTRIES)))

    def _state(self, kind: StateKind, variable: Variable, write: Use | None, uses: list[Use]) -> State:
        use, made_at = write or next(iter(uses), None), self._loop.made_at(variable)
        if not use:
            return State(kind, variable.name, made_at or self._code.entry(*ENTRIES))
        return State(kind, ast.unparse(use.node), use.line, made_at)


def _may_be_state(variable: Variable) -> bool:
    """A global that stands for a library's module or class is none."""
    has_contents = bool(variable.contents.kinds or variable.contents.container_ids)
    return variable.scope != "global" or variable.setting is not NO_SETTING or has_contents


def _is_private(variable: Variable) -> bool:
    return variable.name.startswith("__") or (variable.of_library and variable.name.startswith("_"))


def _result_is_used(write: Use) -> bool:
    """As `queue.pop()` does, where its result is used."""
    call = write.source.parent(write.source.parent(write.node))
    return isinstance(call, ast.Call) and not write.source.is_statement(call)


def _sets_to_true(write: Use) -> bool:
    return isinstance(value := write.assigned_value, ast.Constant) and value.value is True


def _makes_a_generator(write: Use) -> bool:
    """In a loader that has workers, one that is made at the first fetch is never in sight."""
    value = write.assigned_value
    return isinstance(value, ast.Call) and name_of(value.func) in ("default_rng", "RandomState", "Random", "Generator")


def _makes_an_unseeded_generator(write: Use) -> bool:
    """Each worker then makes its own, from the system's entropy. torch's generators all start alike."""
    match write.assigned_value:
        case ast.Call(args=[], keywords=[]) as call:
            return not ast.unparse(call.func).endswith("Generator")
    return False

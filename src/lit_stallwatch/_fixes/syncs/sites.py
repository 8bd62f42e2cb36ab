"""A sync as the report shows it: its line, its fix, and the edited source where an edit is safe."""

from dataclasses import dataclass, replace

from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._evidence.user_code import Rewritten, UserCode
from lit_stallwatch._fixes import FIXES
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.loader.pin_memory import PinMemory
from lit_stallwatch._fixes.syncs.choose import advise, can_remove, key_of, library_of
from lit_stallwatch._fixes.syncs.libraries import owner_of
from lit_stallwatch._fixes.syncs.non_blocking import NonBlocking
from lit_stallwatch._model.edit import Edit, apply_edits
from lit_stallwatch._model.journal import CallSite
from lit_stallwatch._model.report import Site

_IN_A_LOOP = "In a loop, work on all the items at once (torch.stack them), and read one result at the end."
_INTENDED = "It is inside allow_syncs(), so it is taken as intended."
_MAX_EDITED_LINES = 50  # about one screen, so that a replacement can be checked at a glance


@dataclass(frozen=True, slots=True)
class _Excerpt:
    """Some lines of source, starting at `line`, and the text to paste in their place if there is a safe edit."""

    line: int
    text: str | None
    replacement: str | None = None

    @property
    def last_line(self) -> int:
        return self.line + (self.text or "").count("\n")


def site_of(sync: Sync) -> Site:
    """Builds the report's entry for a sync. A library's own sync is shown at the library's line."""
    advice, location = advise(sync), sync.location or CallSite("", 0)
    file, function, excerpt = location.file, location.function, _Excerpt(location.line, location.text)
    # Older journals hold no library source. With those, a sync outside any step is shown at the loop's first line.
    if library_of(sync) and (location.in_step or location.library_sources) and (owner := owner_of(location.library)):
        source = location.library_sources[owner.depth] if owner.depth < len(location.library_sources) else None
        file, function = source.file if source else owner.path, owner.function
        excerpt = _Excerpt(owner.line, source.text if source else None)
    elif not sync.allowed:
        excerpt = _edited_excerpt(sync.code, location, advice) or excerpt
        if excerpt.replacement and (line := _edited_from_above(sync.code, location, excerpt.line)):
            # Replacements must not overlap, so that the user can paste all of them.
            fix = f"{advice.fix} The replacement at line {line} makes this change too."
            advice = replace(advice, fix=fix, condition=None, example=excerpt.replacement)
            excerpt = _Excerpt(location.line, location.text)
    words = [advice.fix, advice.condition, *_other_fixes(sync)] if not excerpt.replacement else [advice.fix]
    if sync.in_a_loop and advice.fixable and not excerpt.replacement:
        words.append(_IN_A_LOOP)
    return Site(
        file=file or None,
        line=excerpt.line or None,
        text=excerpt.text,
        function=function or sync.near,
        library_frame=_most_informative_frame(location.library),
        op=sync.op or location.op or (not location.library and sync.code.usage(location).call) or None,
        per_step=sync.per_step,
        blocked_ms=sync.blocked_ms,
        waited_for=sync.waited_for,
        fix=_INTENDED if sync.allowed else " ".join(dict.fromkeys(filter(None, words))),
        replacement=excerpt.replacement,
        example=None if sync.allowed or excerpt.replacement else advice.example,
        changes=None if sync.allowed else advice.changes,
    )


def loader_site(sync: Sync) -> Site | None:
    """Returns the DataLoader's line with `pin_memory=True`, if the loop uploads its batches from pageable memory."""
    location, loop = sync.location, sync.code.loop
    if not (location and can_remove(sync) and sync.pageable_bytes and advise(sync) is NonBlocking.advice):
        return None
    if not (loop and loop.loader and not loop.loader.pin_memory):
        return None
    if not ((excerpt := _edited_excerpt(sync.code, location, PinMemory.advice)) and excerpt.replacement):
        return None
    return Site(
        file=location.file,
        line=excerpt.line,
        text=excerpt.text,
        fix=PinMemory.advice.fix,
        replacement=excerpt.replacement,
        changes=PinMemory.advice.changes,
    )


def _other_fixes(sync: Sync) -> list[str]:
    """Returns the fixes for the other calls that sync on the same line."""
    if not (location := sync.location) or not location.span or library_of(sync):
        return []
    others = [each for each in _syncs_in_same_file(sync.code, location) if key_of(each) == key_of(location)]
    return [advise(Sync(each, each.op, code=sync.code)).fix for each in others if each.span != location.span]


def _syncs_in_same_file(code: UserCode, location: CallSite) -> list[CallSite]:
    """Returns the call sites that sync in the same file as `location`, itself included.

    A call is recorded a second time once its tensor is known, and that record replaces the first.
    """
    calls = [each for each in dict.fromkeys([location, *code.synced]) if each.file == location.file]
    with_operands = {(each.line, each.span, each.library) for each in calls if each.operands}
    return [each for each in calls if each.operands or (each.line, each.span, each.library) not in with_operands]


def _edited_excerpt(code: UserCode, location: CallSite, advice: Advice) -> _Excerpt | None:
    """Returns the source around a sync, with a replacement if one is safe, or None if the rewrite doesn't apply.

    A replacement must remove every sync on the line. It also includes the edits for other syncs in the lines it covers.
    """
    calls = _syncs_in_same_file(code, location)
    same_line = [each for each in calls if key_of(each) == key_of(location)]
    found = [_rewrite(code, each, advice) for each in same_line]
    if not all(found):
        return None
    lines = tree.lines if (tree := code.tree_at(location)) else []
    first, last = min(each.first_line for each in found if each), max(each.last_line for each in found if each)
    edits = {edit for each in found if each for edit in each.edits or ()}
    if not all(each and each.edits for each in found) or not _fit_one_excerpt(edits, first):
        return _Excerpt(first, lines[first - 1].strip())
    for other in sorted((each for each in calls if each not in same_line), key=lambda each: each.line):
        last = max(last, *(edit.end[0] for edit in edits))
        if first <= other.line <= last and _fit_one_excerpt(more := edits | _edits_of(code, other), first):
            edits = more
    quoted = lines[first - 1 : max(last, *(edit.end[0] for edit in edits))]
    return _Excerpt(first, "\n".join(quoted).strip(), apply_edits(quoted, edits, first).strip())


def _edited_from_above(code: UserCode, location: CallSite, first_line: int) -> int | None:
    """Returns the first line of an earlier replacement that also covers `first_line`, if there is one."""
    above = [each for each in _syncs_in_same_file(code, location) if 0 < first_line - each.line < _MAX_EDITED_LINES]
    for other in sorted(above, key=lambda each: each.line):
        excerpt = None if other.allowed else _edited_excerpt(code, other, advise(Sync(other, other.op, code=code)))
        if excerpt and excerpt.replacement and excerpt.line < first_line <= excerpt.last_line:
            return excerpt.line
    return None


def _rewrite(code: UserCode, location: CallSite, advice: Advice) -> Rewritten | None:
    """Asks the fix whose advice that is, if there is one."""
    if not (fix := next((each for each in FIXES if each.advice == advice), None)):
        return None
    if (location, fix.name) not in code.rewrites:
        code.rewrites[location, fix.name] = fix.rewrite(code, location)
    return code.rewrites[location, fix.name]


def _edits_of(code: UserCode, location: CallSite) -> set[Edit]:
    found = None if location.allowed else _rewrite(code, location, advise(Sync(location, location.op, code=code)))
    return set(found.edits or ()) if found else set()


def _fit_one_excerpt(edits: set[Edit], first_line: int) -> bool:
    """Whether the edits can all be shown, without overlapping, in one excerpt that starts at `first_line`."""
    near = all(first_line <= edit.start[0] and edit.end[0] < first_line + _MAX_EDITED_LINES for edit in edits)
    return near and not any(one is not other and one.overlaps(other) for one in edits for other in edits)


def _most_informative_frame(frames: tuple[str, ...]) -> str | None:
    """Returns the innermost frame that isn't in a generic helper, or else simply the innermost."""
    helpers = ("lightning_utilities/", "torch/_tensor")
    return next((frame for frame in frames if not frame.startswith(helpers)), frames[0] if frames else None)

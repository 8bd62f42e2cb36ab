"""The user's code, and what a run recorded about it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from lit_stallwatch._model.journal import CallSite, LoopEntry
from lit_stallwatch._model.usage import Rewrite, Usage

if TYPE_CHECKING:
    from lit_stallwatch._source.rewrite import Rewritten
    from lit_stallwatch._source.tree import Tree

_MAX_LINES = 100_000  # a damaged journal may hold any number


@dataclass(frozen=True, slots=True)
class UserCode:
    """LibCST takes half a second to import, so that waits until there is a line to read."""

    sources: dict[str, str] = field(default_factory=dict)
    synced: list[CallSite] = field(default_factory=list)  # every call that was seen to sync
    loop: LoopEntry | None = None
    versions: dict[str, str] = field(default_factory=dict)
    _usages: dict[CallSite, Usage] = field(default_factory=dict)
    _rewrites: "dict[tuple[CallSite, Rewrite], Rewritten | None]" = field(default_factory=dict)

    def usage(self, location: CallSite) -> Usage:
        if location not in self._usages and (tree := self._tree(location)):
            from lit_stallwatch._source.usage import usage_at

            self._usages[location] = usage_at(tree, self._placed(location))
        return self._usages.get(location, Usage())

    def rewrite(self, location: CallSite, how: Rewrite) -> "Rewritten | None":
        if (location, how) not in self._rewrites and (tree := self._tree(location)):
            from lit_stallwatch._source.rewrite import rewrite

            self._rewrites[location, how] = rewrite(tree, self._placed(location), how, self.loop)
        return self._rewrites.get((location, how))

    def lines(self, location: CallSite) -> list[str]:
        return tree.lines if (tree := self._tree(location)) else []

    def _placed(self, location: CallSite) -> CallSite:
        """A span is of no use without the file that it is in."""
        return location if location.file in self.sources else replace(location, span=None)

    def _tree(self, location: CallSite) -> "Tree | None":
        """Of the whole file, or where the run didn't keep that, of the one line in its place."""
        if not location.text:
            return None
        from lit_stallwatch._source.tree import parse

        if location.file in self.sources:
            return parse(self.sources[location.file])
        alone = "\n" * min(location.line - 1, _MAX_LINES) + location.text
        return parse(alone) or parse(f"{alone}\n pass")

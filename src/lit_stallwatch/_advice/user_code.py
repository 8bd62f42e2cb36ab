"""The user's code, and what a run recorded about it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from lit_stallwatch._model.journal import CallSite, LoopEntry
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._model.usage import Rewrite, Usage

if TYPE_CHECKING:
    from lit_stallwatch._source.rewrite import Rewritten
    from lit_stallwatch._source.tree import Tree

# A limit on the blank lines put before a lone line of source, as a damaged journal may hold any line number. A choice:
# more than a real source file has.
_MAX_LINES = 100_000


@dataclass(frozen=True, slots=True)
class UserCode:
    """Answers questions about the user's source. LibCST is slow to import, so it is imported on first use."""

    sources: dict[str, str] = field(default_factory=dict)
    synced: list[CallSite] = field(default_factory=list)  # every call that was seen to sync
    loop: LoopEntry | None = None
    versions: dict[str, str] = field(default_factory=dict)
    others: SettingSources = field(
        default_factory=lambda: SettingSources({}, complete=True)
    )  # which may call this code
    _usages: dict[CallSite, Usage] = field(default_factory=dict)
    _rewrites: "dict[tuple[CallSite, Rewrite], Rewritten | None]" = field(default_factory=dict)

    def usage(self, location: CallSite) -> Usage:
        if location not in self._usages and (tree := self._tree(location)):
            from lit_stallwatch._source.usage import usage_at

            self._usages[location] = usage_at(tree, self._with_usable_span(location))
        return self._usages.get(location, Usage())

    def rewrite(self, location: CallSite, how: Rewrite) -> "Rewritten | None":
        if (location, how) not in self._rewrites and (tree := self._tree(location)):
            from lit_stallwatch._source.callers import Callers
            from lit_stallwatch._source.rewrite import rewrite

            callers = Callers((self.others.files | self.sources).values(), complete=self.others.complete)
            self._rewrites[location, how] = rewrite(tree, self._with_usable_span(location), how, self.loop, callers)
        return self._rewrites.get((location, how))

    def lines(self, location: CallSite) -> list[str]:
        return tree.lines if (tree := self._tree(location)) else []

    def _with_usable_span(self, location: CallSite) -> CallSite:
        """Returns the call site, without its span if the run didn't keep the file that the span refers to."""
        return location if location.file in self.sources else replace(location, span=None)

    def _tree(self, location: CallSite) -> "Tree | None":
        """Parses the call site's file. If the run didn't keep the file, parses the one line at its own line number."""
        if not location.text:
            return None
        from lit_stallwatch._source.tree import parse

        if location.file in self.sources:
            return parse(self.sources[location.file])
        alone = "\n" * min(location.line - 1, _MAX_LINES) + location.text
        return parse(alone) or parse(f"{alone}\n pass")

"""The user's code around the syncs of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite, LoopEntry
from lit_stallwatch._model.settings import SettingSources
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.tree import Tree, cst, parse
from lit_stallwatch._source.usage import Usage, expressions_at, usage_at

_MAX_LINE = 100_000  # a damaged journal may hold any line number


class Rewritten(NamedTuple):
    """The lines of the call that a fix is about, and its edits, which may reach past them."""

    first_line: int
    last_line: int
    edits: list[Edit] | None  # None if none is safe


@dataclass(frozen=True)
class UserCode:
    sources: dict[str, str] = field(default_factory=dict)  # the files that sync
    synced: list[CallSite] = field(default_factory=list)  # every call that was seen to sync
    loop: LoopEntry | None = None
    versions: dict[str, str] = field(default_factory=dict)
    others: SettingSources = field(default_factory=lambda: SettingSources({}, complete=True))  # which may call them
    rewrites: dict[tuple[CallSite, str], Rewritten | None] = field(default_factory=dict)  # those made, by fix
    _usages: dict[CallSite, Usage] = field(default_factory=dict)

    @cached_property
    def callers(self) -> Callers:
        return Callers((self.others.files | self.sources).values(), complete=self.others.complete)

    def usage(self, location: CallSite) -> Usage:
        if location not in self._usages and (tree := self.tree_at(location)):
            self._usages[location] = usage_at(tree, self._with_usable_span(location))
        return self._usages.get(location, Usage())

    def expressions_at(self, tree: Tree, location: CallSite) -> list[cst.BaseExpression]:
        return expressions_at(tree, self._with_usable_span(location))

    def tree_at(self, location: CallSite) -> Tree | None:
        """Parses the call site's file. If the run didn't keep the file, parses the one line at its own line number."""
        if not location.text:
            return None
        if location.file in self.sources:
            return parse(self.sources[location.file])
        alone = "\n" * min(location.line - 1, _MAX_LINE) + location.text
        return parse(alone) or parse(f"{alone}\n pass")

    def _with_usable_span(self, location: CallSite) -> CallSite:
        """Returns the call site, without its span if the run didn't keep the file that the span refers to."""
        return location if location.file in self.sources else replace(location, span=None)

"""One form of a script, with what a trial has seen of it. Its methods give None where no change is safe."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from lit_stallwatch._installed import is_installed
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.script_layout import Layout
from lit_stallwatch._source import shell_scripts
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.keywords import given_for, keyword_edits
from lit_stallwatch._source.origins import Origins
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import Constant, argument, called, code_of, cst, is_literal, unpacked_in
from lit_stallwatch._source.values import key_of
from lit_stallwatch._source.variant import Variant, is_editable
from lit_stallwatch._source.way import reads_outside, way_to
from lit_stallwatch._words import file_name

_LARGEST_CONFIG_BYTES = 1 << 16


class Project:
    def __init__(
        self, variant: Variant, layout: Layout, command: list[str], framework: str | None, *, has_bfloat16: bool = True
    ) -> None:
        self.layout, self.framework, self.has_bfloat16 = layout, framework, has_bfloat16
        self.follows_values = True  # to where they are set. If not, each is written in the call that takes it
        self._variant, self._command = variant, variant.command(command)
        # A script may read all its sources, to save a copy.
        configs = {path: text for path, text in self._texts(layout.configs).items() if "import torch" not in text}
        paths = dict.fromkeys([*layout.files, *(path for path, _ in (*layout.loaders, *layout.step_places)), *configs])
        self.sources = Sources({path: variant.text(path) for path in paths if is_editable(path)})
        self._configs = {path: text for path, text in configs.items() if not path.endswith(".py")}

    @cached_property
    def origins(self) -> Origins:
        named = (os.path.realpath(word) for word in self._command if word.endswith(shell_scripts.SUFFIXES))
        shells = self._texts(path for path in named if self.follows_values and not is_installed(path))
        return Origins(self.layout, self._command, self.sources, self._configs, shells)

    def place_of(self, code: Code[cst.CSTNode]) -> str:
        """As the line is numbered in the user's own file."""
        return f"{file_name(code.path)}:{self._variant.original_line(code.path, code.line)}"

    def paste(self, site: Site) -> Change | None:
        """Puts a site's drop-in replacement in place of its lines."""
        path = os.path.realpath(site.file or "")
        if not (site.replacement and site.text and site.line and is_editable(path)):
            return None
        lines = self._variant.text(path).split("\n")[site.line - 1 :][: site.text.count("\n") + 1]
        if "\n".join(lines).strip() != site.text:
            return None
        start = site.line, len(lines[0]) - len(lines[0].lstrip())
        return Change.of(path, Edit(start, (site.line + len(lines) - 1, len(lines[-1].rstrip())), site.replacement))

    def set_on_trainer(self, keyword: str, value: Constant) -> Change | None:
        """Of Lightning's Trainer, Hugging Face's TrainingArguments, or a plain loop's Accelerator."""
        if calls := self._trainer_calls():
            return Change.of_all([self.set_keyword(call, keyword, value) for call in calls])
        origins = self.origins
        if self.framework == "lightning":
            sections = [each for each in origins.sections if each.class_path.endswith(".Trainer")]
            sections = sections or [each for each in origins.sections if each.keys[1:][-1:] == ("trainer",)]
            flag = f"trainer.{keyword}"
        elif self.framework == "transformers" and keyword not in self.layout.flags:
            sections, flag = [each for each in origins.sections if "output_dir" in each.scalars], keyword
        else:
            sections, flag = [], keyword
        in_config = origins.set_in(sections[-1], keyword, value) if sections else None
        return in_config or origins.set_flag(flag, value)

    def set_on_configured(self, class_name: str, keyword: str, value: Constant) -> Change | None:
        """Of each object of a class such as "AdamW" that a config or LightningCLI's command has built."""
        origins = self.origins
        sections = [each for each in origins.sections if each.class_path.rpartition(".")[2] == class_name]
        in_configs = [origins.set_in(each, keyword, value) for each in sections]
        return origins.set_beside_class(class_name, keyword, value) or Change.of_all(in_configs)

    def set_keyword(self, call: Code[cst.Call], keyword: str, value: Constant) -> Change | None:
        if given := given_for(call.node, keyword):
            return self.replace_value(call, given, value)
        edits = [(call.path, edit) for edit in keyword_edits(call.tree, call.node, keyword, code_of(value))]
        return self.set_in_options(call, keyword, value) or (Change(edits) if edits else None)

    def set_in_options(self, call: Code[cst.Call], keyword: str, value: Constant) -> Change | None:
        """In the config's section that a call gets its keywords from, if nothing else reads that section."""
        name = (options := options_of(call.node)) and key_of(options)
        if not (name and self.follows_values) or reads_outside(call, name, self.sources):
            return None
        sections = [each for each in self.origins.sections if each.keys[-1] == name]
        return self.origins.set_in(sections[-1], keyword, value) if sections else None

    def replace_value(self, call: Code[cst.Call], given: cst.BaseExpression, value: Constant) -> Change:
        """Changes an argument where its value is set, or else in the call."""
        in_call = Change([(call.path, call.tree.replace(given, code_of(value)))])
        if is_literal(given):
            return in_call
        way = way_to(call, given, self.sources)
        can_follow = self.follows_values and not (way.is_computed or way.other_reads)
        note = f"{self.place_of(call)} no longer takes its value from {call.tree.code(given)}"
        return (self.origins.set_value(way, value) if can_follow else None) or replace(in_call, note=note)

    def _trainer_calls(self) -> list[Code[cst.Call]]:
        """Those that a trial has seen, of any subclass. Or else, of several, those before the training in its file."""
        seen = [
            Code(at.place[0], tree, call)
            for made in self.layout.trainers
            for at in made.stack
            if (tree := self.sources.tree_of(at.place[0]))
            for call in tree.calls_at(at.place[1])
            if called(call) == made.kind
        ]
        if seen:
            return list(dict.fromkeys(seen))
        calls, (path, line) = self.sources.trainer_calls(self.framework), self.layout.loop or ("", 0)
        return calls if len(calls) == 1 else [each for each in calls if each.path == path and each.line <= line]

    def _texts(self, paths: Iterable[str]) -> dict[str, str]:
        texts = {}
        for path in filter(_is_users_config, paths):
            with suppress(SyntaxError, UnicodeError):  # its encoding is unknown
                texts[path] = self._variant.text(path)
        return texts


def options_of(call: cst.Call) -> cst.BaseExpression | None:
    """What holds more of its keywords, as in `f(**options)` or Hydra's `instantiate(options)`."""
    return argument(call, "config", 0) if called(call) == "instantiate" else unpacked_in(call)


def _is_users_config(path: str) -> bool:
    """A download in a cache is not, nor a file of data."""
    file = Path(path)
    return ".cache" not in file.parts and file.is_file() and file.stat().st_size <= _LARGEST_CONFIG_BYTES

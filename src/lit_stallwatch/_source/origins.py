"""Changes a value where it is set: in the command, a config file, a flag's default or a literal.

No library's way with its configs is traced. The place is found by the names on the value's way, and by the value that
it had in a trial.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lit_stallwatch._model.script_layout import Flag, Layout
from lit_stallwatch._source import command_line, shell_scripts
from lit_stallwatch._source.change import Change
from lit_stallwatch._source.configs import ARGUMENTS_KEY, Section, sections_in
from lit_stallwatch._source.sources import Code, Sources
from lit_stallwatch._source.tree import Constant, argument, code_of, cst, is_literal, positional, receiver, string_in
from lit_stallwatch._source.way import Way, is_default, names_around

_OF_ANOTHER_SPLIT = re.compile(r"(^|_)(val|valid|validation|eval|evaluation|test|predict)(_|$)", re.IGNORECASE)


class Rank(IntEnum):
    """Where several places have the value, the first of these is the one that counts."""

    COMMAND = 0
    CONFIG = 1
    LITERAL = 2
    FLAG = 3
    DEFAULT = 4


class Origin(NamedTuple):
    rank: Rank
    keys: tuple[str, ...]  # such as ("data", "num_workers")
    now: str | None  # its value, if that shows
    change: Change | None
    path: str = ""


class Origins:
    """`configs` has the text of each config file that a trial has read, and `shells` that of each shell script."""

    def __init__(
        self, layout: Layout, command: list[str], sources: Sources, configs: dict[str, str], shells: dict[str, str]
    ) -> None:
        self._layout, self._command, self._sources, self._configs = layout, command, sources, configs
        self._shells = shells
        self._start = command_line.start_of_arguments(command, layout.argv[0]) if layout.argv else None
        self._arguments = command[self._start :] if self._start else layout.argv[1:]

    @cached_property
    def sections(self) -> list[Section]:
        return [section for path, text in self._configs.items() for section in sections_in(path, text)]

    def set_value(self, way: Way, value: Constant, now: object = None) -> Change | None:
        """`now` is the value that it had in a trial, if that is known."""
        found = [each for name in sorted(way.names) for each in self._named(name, value)]
        found += [self._literal(each, value) for each in way.literals]
        found = [each for each in found if now is None or each.now is None or _is_same(each.now, now)]
        found = [each for each in found if not any(map(_is_another_split, set(each.keys) - way.words))]

        def fit(origin: Origin) -> tuple[int, int, bool]:
            owners = origin.keys[:-1]
            return -origin.rank, len(way.words.intersection(owners)), "train" in " ".join(owners).lower()

        best = max(map(fit, found), default=None)
        return self._change_all([each for each in found if fit(each) == best])

    def set_in(self, section: Section, key: str, value: Constant) -> Change | None:
        """Also where the command or another file overrides that key."""
        keys = (*section.keys, key)
        found = [each for each in self._named(key, value) if each.rank <= Rank.CONFIG and _is_same_key(each.keys, keys)]
        first = min((each.rank for each in found), default=None)
        if found:
            return self._change_all([each for each in found if each.rank == first])
        return self._in_config(section, key, value)

    def set_flag(self, name: str, value: Constant) -> Change | None:
        """`name` is that of the flag's value, such as `trainer.precision`."""
        flag = self._layout.flags.get(name)
        return self._flag(name, flag, value).change if flag else None

    def set_beside_class(self, class_name: str, key: str, value: Constant) -> Change | None:
        """For a class that LightningCLI's command names, as in `--optimizer AdamW`."""
        for name, _, _, now in command_line.assignments(self._arguments):
            if self._start and name in self._layout.flags and now.rpartition(".")[2] == class_name:
                return Change(arguments=(f"--{name}.{ARGUMENTS_KEY}.{key}={value}",))
        return None

    def _change_all(self, origins: list[Origin]) -> Change | None:
        """Several must be one key, in files that override each other. One that the command names wins."""
        words = {Path(word.rpartition("=")[2]).stem for word in self._arguments}
        origins = [each for each in origins if each.path and Path(each.path).stem in words] or origins
        changes = [each.change for each in origins if each.change and _is_same_key(each.keys, origins[0].keys)]
        is_unclear = len(changes) < len(origins) or (len(origins) > 1 and origins[0].rank > Rank.CONFIG)
        return None if is_unclear or not changes else sum(changes[1:], changes[0])

    def _named(self, name: str, value: Constant) -> Iterator[Origin]:
        flags = self._layout.flags
        for dest, flag in flags.items():
            if dest.rpartition(".")[2] == name:
                yield self._flag(dest, flag, value)
        for dotted, index, before, now in command_line.assignments(self._arguments):
            keys = tuple(each for each in dotted.split(".") if each != ARGUMENTS_KEY)
            if keys[-1:] == (name,) and dotted not in flags:
                yield Origin(Rank.COMMAND, keys, now, self._in_command(index, before, dotted, value))
        for section in self.sections:
            if scalar := section.scalars.get(name):
                change = self._in_config(section, name, value)
                shown = None if "${" in scalar.text else scalar.text
                if not self._is_referred_to(section, name):
                    yield Origin(Rank.CONFIG, (*section.keys, name), shown, change, section.path)

    def _is_referred_to(self, section: Section, name: str) -> bool:
        """By an interpolation, such as `${data.num_workers}`, through which it would reach other places."""
        references = (each for text in self._configs.values() for each in re.findall(r"\$\{\.*([\w.]+)\}", text))
        paths = (tuple(each.split(".")) for each in references)
        is_top = len(section.keys) == 1 and not section.class_path
        return any(is_top if keys == (name,) else (*section.keys, name)[-len(keys) :] == keys for keys in paths)

    def _in_config(self, section: Section, key: str, value: Constant) -> Change | None:
        edit = section.set(key, value)
        return Change([(section.path, edit)], configs=frozenset([section.path])) if edit else None

    def _in_command(self, index: int, before: str, name: str, value: Constant) -> Change | None:
        if not self._start:
            return self._through_a_shell(index, before, name, value)
        if _is_same(self._arguments[index][len(before) :] or "True", value):
            return Change()
        return Change(replaced_words={self._start + index: f"{before}{value}"}, note=f"the command's {name} changes")

    def _through_a_shell(self, index: int, before: str, name: str, value: Constant) -> Change | None:
        """In the command, if the shell script hands its own arguments on, and otherwise in that script."""
        given = self._arguments[index if before else index - 1 : index + 1]
        words = [*given[:-1], f"{before}{value}"]
        for end in reversed(range(len(given), len(self._command) + 1)):
            if self._command[end - len(given) : end] == given and self._shells:
                note = f"the command's {name} changes"
                return Change(replaced_words={end - 1: words[-1]}, note=note, script_words=(tuple(words),))
        for path, text in self._shells.items():
            if edit := shell_scripts.set_flag(text, self._layout.argv[0], before or f"{given[0]} ", value):
                return Change([(path, edit)], configs=frozenset([path]), script_words=(tuple(words),))
        return None

    def _literal(self, code: Code[cst.BaseExpression], value: Constant) -> Origin:
        configs = frozenset({code.path}.intersection(self._layout.configs))
        change = Change([(code.path, code.tree.replace(code.node, code_of(value)))], configs=configs)
        rank = Rank.DEFAULT if is_default(code) else Rank.CONFIG if configs else Rank.LITERAL
        return Origin(rank, names_around(code), string_in(code.node) or code.tree.code(code.node), change, code.path)

    def _flag(self, dest: str, flag: Flag, value: Constant) -> Origin:
        """One that the command doesn't give gets a new default, so that the user can still set it."""
        keys, longest = tuple(dest.split(".")), max(flag.names, key=len)
        given = flag.takes_value and command_line.value_of(flag, self._arguments, list(self._layout.flags.values()))
        if given:
            now = self._arguments[given[0]][len(given[1]) :] or "True"
            change = self._in_command(*given, longest, value) if flag.accepts(value) else None
            return Origin(Rank.COMMAND, keys, now, change)
        if not flag.accepts(value):
            return Origin(Rank.FLAG, keys, None, None)
        if flag.takes_value and (default := self._default_of(longest)):
            edit = default.tree.replace(default.node, code_of(value))
            change = Change([(default.path, edit)], note=f"the default of {longest} becomes {value}")
            return Origin(Rank.FLAG, keys, string_in(default.node) or default.tree.code(default.node), change)
        if not self._start:
            return Origin(Rank.FLAG, keys, None, self._new_default(dest, value))
        word = f"{longest}={value}" if flag.takes_value else longest
        return Origin(Rank.FLAG, keys, None, Change(arguments=(word,), note=f"the command gets {word}"))

    def _default_of(self, flag: str) -> Code[cst.BaseExpression] | None:
        """If a file adds the flag once, with a literal for its default."""
        for path, tree in self._sources.trees_with(flag):
            calls = [call for call in tree.calls_to("add_argument") if flag in map(string_in, positional(call))]
            if len(calls) == 1 and (default := argument(calls[0], "default")) and is_literal(default):
                return Code(path, tree, default)
        return None

    def _new_default(self, dest: str, value: Constant) -> Change | None:
        """For a flag that a library has added, where another program gives the script its arguments."""
        calls = self._sources.calls_to("parse_args", "parse_known_args", "parse_args_into_dataclasses")
        if len(calls) != 1 or not (dest.isidentifier() and isinstance(parser := receiver(calls[0].node), cst.Name)):
            return None
        tree = calls[0].tree
        if not (statement := tree.enclosing(parser, cst.SimpleStatementLine)):
            return None
        line = f"{parser.value}.set_defaults({dest}={code_of(value)})"
        return Change.of(calls[0].path, tree.line_before(statement, line))


def _is_another_split(key: str) -> bool:
    return bool(_OF_ANOTHER_SPLIT.search(key)) and "train" not in key.lower()


def _is_same(text: str, value: object) -> bool:
    spellings = {"True": ("true", "yes", "on", "1"), "False": ("false", "no", "off", "0")}
    return text.lower() in spellings.get(str(value), (str(value).lower(),))


def _is_same_key(keys: tuple[str, ...], others: tuple[str, ...]) -> bool:
    """The first of either may be only a folder's name."""
    shortest = min(len(keys), len(others))
    length = shortest - 1 if shortest > 2 else shortest
    return keys[-length:] == others[-length:]

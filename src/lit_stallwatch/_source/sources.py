"""All of the user's files, with the questions that are asked across them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic

from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.tree import Node, Tree, called, cst, last_name, parse, string_in
from lit_stallwatch._words import file_name

# What may load an optimizer's state: torch, Lightning and its CLI, Fabric, Accelerate, DeepSpeed and the Trainer.
_NAMES_OF_RESUMING = (
    "resume", "ckpt_path", "LightningCLI", "load_checkpoint", "set_state_dict", "set_optimizer_state_dict",
)  # fmt: skip
_METHODS_OF_RESUMING = (".load_state", "abric.load", ".fit(", ".train(")


@dataclass(frozen=True)
class Code(Generic[Node]):
    """A node, and the file that it is in."""

    path: str
    tree: Tree
    node: Node

    @property
    def line(self) -> int:
        return self.tree.start(self.node)[0]

    def has_word(self, word: str) -> bool:
        return word in self.tree.words_in(self.node)

    @property
    def words_of_statement(self) -> set[str]:
        kinds = cst.BaseSmallStatement, cst.BaseStatement
        return self.tree.words_in(next(each for each in self.tree.ancestors(self.node) if isinstance(each, kinds)))

    @property
    def place(self) -> str:
        return f"{file_name(self.path)}:{self.line}"


@dataclass(frozen=True)
class Sources:
    """Parsing is slow, so each question names some words, and only the files that have one of them are parsed.

    A trace has no files. Its questions then name no kind of node, as that would import LibCST.
    """

    files: dict[str, str] = field(default_factory=dict)
    complete: bool = True  # no file of the job's is missing
    unreadable: set[str] = field(default_factory=set)  # the files that a question has failed to parse

    @cached_property
    def callers(self) -> Callers:
        return Callers(self.files.values(), complete=self.complete)

    def tree_of(self, path: str) -> Tree | None:
        if path in self.files and not parse(self.files[path]):
            self.unreadable.add(path)
        return parse(self.files[path]) if path in self.files else None

    def path_of(self, tree: Tree) -> str:
        return next(path for path, text in self.files.items() if text == "\n".join(tree.lines))

    def trees_with(self, *words: str) -> Iterator[tuple[str, Tree]]:
        paths = (path for path, text in self.files.items() if any(word in text for word in words))
        return ((path, tree) for path in paths if (tree := self.tree_of(path)))

    def find(self, kind: type[Node], *words: str) -> Iterator[Code[Node]]:
        return (Code(path, tree, node) for path, tree in self.trees_with(*words) for node in tree.find(kind))

    def calls_to(self, *names: str) -> list[Code[cst.Call]]:
        return [code for code in self.find(cst.Call, *names) if called(code.node) in names] if self.files else []

    def strict_safetensors_save(self) -> Code[cst.BaseExpression] | None:
        """A use of one of its functions that raise for a weight which isn't contiguous, called or only passed on."""
        imported = {word for each in self._uses("safetensors") for word in each.words_of_statement}
        uses = self._uses("save_file", "save") if imported else ()
        return next((each for each in uses if _may_save_strictly(each, imported)), None)

    def first_use(self, *names: str) -> Code[cst.BaseExpression] | None:
        return next(self._uses(*names), None)

    def _uses(self, *names: str) -> Iterator[Code[cst.BaseExpression]]:
        """Of a variable, an attribute, a keyword or a module, and then of a string, such as a dictionary's key."""
        if self.files:
            yield from (code for code in self.find(cst.Name, *names) if code.node.value in names)
            yield from (code for code in self.find(cst.SimpleString, *names) if string_in(code.node) in names)

    def names_leading_to(self, targets: Iterable[Code[cst.BaseExpression]]) -> set[str]:
        """Of each class, function, variable and alias through which one of them may be reached, in any scope."""
        names: set[str] = set()
        while new := {name for each in targets for name in _names_of_holders(each)} - names:
            names |= new
            targets = list(self._uses(*new))
        return names

    def assignments_to(self, *names: str) -> Iterator[Code[cst.Assign]]:
        """The name "b.c" is that of `a.b.c = ...`, and "c" is also that of `a["c"] = ...`. A variable has none."""
        for code in self.find(cst.Assign, *names) if self.files else ():
            targets = [f".{_name_of_target(code.tree, each.target)}" for each in code.node.targets]
            if any(target.endswith(f".{name}") for target in targets for name in names):
                yield code

    def values_given(self, *names: str) -> Iterator[Code[cst.BaseExpression]]:
        """What is assigned to one of the names, or is given for it as a keyword, a key or a parameter's default."""
        for code in self._uses(*names):
            if value := _value_for(code.tree, code.node):
                yield Code(code.path, code.tree, value)

    def trainer_calls(self, framework: str | None) -> list[Code[cst.Call]]:
        """Those that take a framework's settings. A plain loop may give some to an Accelerator."""
        if framework != "transformers":
            return self.calls_to("Trainer" if framework else "Accelerator")
        calls = self.find(cst.Call, "TrainingArguments")
        return [code for code in calls if called(code.node).endswith("TrainingArguments")]

    @cached_property
    def clips_through_lightning(self) -> bool:
        """Or through Fabric. A script that has neither may have a function of its own by that name."""
        calls = self.calls_to("clip_gradients")
        if not calls or not self.complete or any(self.trees_with("lightning")):
            return bool(calls)
        return all(each.node.name.value != "clip_gradients" for each in self.find(cst.FunctionDef, "clip_gradients"))

    @cached_property
    def may_resume(self) -> bool:
        """Whether the job may load an optimizer's state. A flag or a config's key counts by its name."""
        if not self.complete:
            return True
        names = (code.node.value for code in self.find(cst.Name, *_NAMES_OF_RESUMING))
        texts = (code.node.value for code in self.find(cst.SimpleString, *_NAMES_OF_RESUMING))
        return (
            any(word in each for found in (names, texts) for each in found for word in _NAMES_OF_RESUMING)
            or any(map(_may_load_an_optimizer, self.find(cst.Attribute, *_METHODS_OF_RESUMING)))
            or bool(self.unreadable)
        )


def _may_save_strictly(use: Code[cst.BaseExpression], imported: set[str]) -> bool:
    parent = use.tree.parent(use.node)
    if isinstance(parent, cst.ImportAlias):
        return bool(parent.asname) and "safetensors" in use.words_of_statement  # its uses have another name
    owner = use.tree.code(parent.value) if isinstance(parent, cst.Attribute) else use.tree.code(use.node)
    is_theirs = last_name(use.node) == "save_file" or (owner != "torch" and owner.partition(".")[0] in imported)
    return is_theirs and "contiguous" not in use.words_of_statement


def _names_of_holders(code: Code[cst.BaseExpression]) -> Iterator[str]:
    """A method is reached through its class."""
    for outer in code.tree.ancestors(code.node):
        if isinstance(outer, cst.ClassDef) or (
            isinstance(outer, cst.FunctionDef) and not code.tree.enclosing(outer, cst.ClassDef)
        ):
            yield outer.name.value
        elif isinstance(outer, cst.Assign) and code.tree.within(code.node, outer.value):
            yield from (word for each in outer.targets for word in code.tree.words_in(each) - {"self"})
        elif isinstance(outer, cst.ImportAlias):
            yield from code.tree.words_in(outer.asname)


def _name_of_target(tree: Tree, target: cst.BaseExpression) -> str:
    index = target.slice[0].slice if isinstance(target, cst.Subscript) else None
    return (isinstance(index, cst.Index) and string_in(index.value)) or (
        "" if isinstance(target, cst.Name) else tree.code(target)
    )


def _value_for(tree: Tree, name: cst.BaseExpression) -> cst.BaseExpression | None:
    parent = tree.parent(name)
    if isinstance(parent, cst.Arg) and parent.keyword is name:
        return parent.value
    if isinstance(parent, cst.DictElement) and parent.key is name:
        return parent.value
    if isinstance(parent, cst.Param) and parent.name is name:
        return parent.default
    return tree.assigned_value(parent if isinstance(parent, cst.Attribute) and parent.attr is name else name)


def _may_load_an_optimizer(method: Code[cst.Attribute]) -> bool:
    name, owner = method.node.attr.value, (last_name(method.node.value) or called(method.node.value)).lower()
    if name == "load_state_dict":
        return "opt" in owner or not owner.endswith(("model", "net", "module"))
    if name in ("fit", "train") and (call := method.tree.call_on(method.node.value)):
        is_given_a_checkpoint = name == "train" and owner.endswith("trainer") and bool(call.args)
        return is_given_a_checkpoint or any(each.star == "**" for each in call.args)
    return name == "load_state" or (name == "load" and owner.endswith("fabric"))

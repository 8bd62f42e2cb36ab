"""Turns one fix into a change of the script: an edit of its source, or else the flag or key that it takes."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.report import Site
from lit_stallwatch._model.script_layout import Place
from lit_stallwatch._script.trial.record import TrialRecord
from lit_stallwatch._source import insertions, values
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.kept_outputs import keeps_an_output
from lit_stallwatch._source.switches import is_literal, training_arguments
from lit_stallwatch._source.tree import Tree, argument, called, parse, positional
from lit_stallwatch._source.variant import Variant, is_editable
from lit_stallwatch._tune.shared_loader import CallChain, CannotTellApart, Link
from lit_stallwatch._words import file_name

_Call = tuple[str, Tree, cst.Call]
_OTHER_NAMES = {"num_workers": ("workers", "n_workers")}  # that scripts often give the flag
_MOST_POSITIONAL = 3  # DataLoader's dataset, batch_size and shuffle. With more, a keyword might be given twice
_LOADER_DEFAULTS = {"num_workers": "0", "prefetch_factor": "None", "persistent_workers": "False", "pin_memory": "False"}
_ALSO_EVALUATES = ("eval_dataset", ".evaluate(", ".predict(")
# What may be a loader's own attribute: any such read but that of a batch size among the script's settings.
_READS_A_LOADER = re.compile(
    r"(?<!\bdata)\.(batch_)?sampler\b|\b(?!(args?|opts?|options|cfg|conf|config|h?params|flags|self)\.)\w+\.batch_size\b"
    r"|[])]\.batch_size\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Change:
    edits: list[tuple[str, Edit]] = field(default_factory=list)
    arguments: tuple[str, ...] = ()
    unset: tuple[str, ...] = ()
    # What the user must set, where the value is not the source's to say. Its edits are then only for the trial.
    to_set: str | None = None
    note: str | None = None

    def __add__(self, other: "Change") -> "Change":
        """Of two edits to the source. Two that insert at one place are joined."""
        edits = {(path, edit.start, edit.end): edit for path, edit in self.edits}
        for path, edit in other.edits:
            earlier = edits.get(key := (path, edit.start, edit.end))
            edits[key] = edit._replace(text=earlier.text + edit.text) if earlier and earlier != edit else edit
        return Change([(key[0], edit) for key, edit in edits.items()], note=self.note or other.note)

    def applied_to(self, variant: Variant) -> Variant:
        return replace(variant.with_edits(self.edits), arguments=self.arguments, unset=self.unset)


class Editor:
    """For the form of the script that made `record`. Its methods give None where no change is safe."""

    def __init__(self, variant: Variant, record: TrialRecord, script: list[str]) -> None:
        self._variant, self._record, self._layout, self._script = variant, record, record.layout, script
        self._files = [path for path in dict.fromkeys(record.layout.files) if is_editable(path)]

    def paste(self, site: Site) -> Change | None:
        path = os.path.realpath(site.file or "")
        if not (site.replacement and site.text and site.line and is_editable(path)):
            return None
        lines = self._variant.text(path).split("\n")[site.line - 1 :][: site.text.count("\n") + 1]
        if "\n".join(lines).strip() != site.text:
            return None
        start = site.line, len(lines[0]) - len(lines[0].lstrip())
        edit = Edit(start, (site.line + len(lines) - 1, len(lines[-1].rstrip())), site.replacement)
        hides_value = site.replacement.count("prog_bar=False") > site.text.count("prog_bar=False")
        return Change([(path, edit)], note="the progress bar no longer shows that value" if hides_value else None)

    def set_on_loader(self, keyword: str, value: bool | int) -> Change | None:
        """On the training's loader alone. Whether its dataset can have that setting is for the findings to say."""
        try:
            return self._set_on_loader(keyword, value)
        except CannotTellApart:
            return None

    def why_not_on_loader(self, keyword: str, value: bool | int) -> str | None:
        """Where other loaders are the reason that `set_on_loader` gives no change."""
        try:
            self._set_on_loader(keyword, value)
        except CannotTellApart:
            if not self._loader:
                return "The Trainer gives that setting to its evaluation's loaders too, so check their datasets first."
            return f"{self._place(*self._loader)} makes other loaders too, so set it for the training's alone."
        return None

    def _set_on_loader(self, keyword: str, value: bool | int) -> Change | None:
        if self._record.framework == "transformers":
            if keyword in ("num_workers", "persistent_workers") and self._may_evaluate_another_kind_of_dataset():
                raise CannotTellApart
            return self.set_on_trainer(f"dataloader_{keyword}", str(value))
        if not (self._loader and self._chain):
            return None if self._has_other_loaders else self._set(None, keyword, str(value), str(value))
        path, tree, call = self._loader
        code, options = str(value), insertions.unpacked_in(call)
        if self._chain.may_get_another_dataset_later():
            raise CannotTellApart
        if self._chain.is_shared():
            return self._set_on_shared_loader(self._chain, path, tree, call, keyword, code)
        if keyword in ("persistent_workers", "prefetch_factor"):  # each raises with no workers
            if (workers := argument(call, "num_workers")) and not is_literal(workers):
                has_workers = f"{tree.operand(workers)} > 0"
                code = has_workers if value is True else f"{value} if {has_workers} else None"
        if (given := argument(call, keyword)) and self._feeds_other_loaders(tree, call, given):
            note = f"this loader no longer follows {tree.code(given)}, which other code reads too"
            return Change([(path, tree.replace(given, code))], note=note)
        change = self._set(self._loader, keyword, str(value), code, by_any_flag=not self._has_other_loaders)
        if not change and options and keyword == "num_workers" and len(positional(call)) <= _MOST_POSITIONAL:
            return self._set_workers_in_options(path, tree, call, options, code)
        return change

    def _set_on_shared_loader(
        self, chain: CallChain, path: str, tree: Tree, call: cst.Call, keyword: str, code: str
    ) -> Change | None:
        if len(positional(call)) > _MOST_POSITIONAL:
            return None
        try:
            return Change(chain.set_keyword(keyword, code, _LOADER_DEFAULTS[keyword]))
        except CannotTellApart:
            options = insertions.unpacked_in(call)
            if not options or keyword != "num_workers":
                raise
        if self._layout.given_workers is None:
            code, edits = chain.own_value(keyword, code, _LOADER_DEFAULTS[keyword])
            return Change([(path, _with_default_workers(tree, options, code)), *edits])
        code, edits = chain.own_value(keyword, code, f'{tree.operand(options)}.get("num_workers", 0)')
        return Change([(path, _with_other_workers(tree, options, code)), *edits])

    def _set_workers_in_options(
        self, path: str, tree: Tree, call: cst.Call, options: cst.BaseExpression, code: str
    ) -> Change | None:
        """For a loader that is made with `**options`."""
        if self._layout.given_workers is None:
            return _of(path, _with_default_workers(tree, options, code))
        overriding = [(path, _with_other_workers(tree, options, code))]
        if self._has_other_loaders:
            return Change(overriding, note=f"this loader no longer takes its workers from {tree.code(options)}")
        written = values.values_under_key(tree, "num_workers")
        if len(written) == 1 and tree.code(written[0]) == str(self._layout.given_workers):
            return _of(path, tree.replace(written[0], code))
        where = self._place(path, tree, call)
        return Change(overriding, to_set=f"Set num_workers to {code} in {tree.code(options)}, for {where}")

    def _feeds_other_loaders(self, tree: Tree, call: cst.Call, given: cst.BaseExpression) -> bool:
        """Whether changing the value where it is written might."""
        if is_literal(given) or not self._has_other_loaders:
            return False
        origin = values.origin_of(tree, given, hops=1)
        keys = {values.key_of(each) for each in (given, origin) if not is_literal(each)}
        if None in keys or origin is not values.origin_of(tree, given):
            return True
        return any(
            not (its_tree is tree and (read is origin or tree.within(read, call)))
            for key in filter(None, keys)
            for _, its_tree in self._trees_with(key)
            for read in values.reads_of_key(its_tree, key)
        )

    @cached_property
    def _has_other_loaders(self) -> bool:
        calls = [call for _, tree in self._trees_with("DataLoader") for call in tree.find(cst.Call)]
        return sum(called(call).endswith("DataLoader") for call in calls) > 1

    def _may_evaluate_another_kind_of_dataset(self) -> bool:
        """A Hugging Face Trainer gives one setting to all its loaders, but only the training's was looked at."""
        if not any(map(self.mentions, _ALSO_EVALUATES)):
            return False
        return any(
            method.name.value in ("__getitem__", "__iter__")
            and (owner := tree.enclosing(method, cst.ClassDef))
            and owner.name.value not in self._layout.dataset_classes
            and not any("Sampler" in tree.code(base) for base in owner.bases)
            for _, tree in self._trees_with("class ")
            for method in tree.find(cst.FunctionDef)
        )

    def set_on_trainer(self, keyword: str, code: str) -> Change | None:
        framework = self._record.framework
        name = {"lightning": "Trainer", "transformers": "TrainingArguments"}.get(framework or "", "Accelerator")
        calls = [
            (path, tree, call)
            for path, tree in self._trees_with(name)
            for call in (training_arguments(tree) if framework == "transformers" else tree.calls_to(name))
        ]
        return self._set(calls[0] if len(calls) == 1 else None, keyword, code.strip('"'), code)

    def index_by_batch(self) -> Change | None:
        if not (self._loader and self._chain) or self._record.framework or any(self._trees_with("Accelerator")):
            return None  # they replace a loader's sampler to share it among ranks
        path, tree, call = self._loader
        if self._has(_READS_A_LOADER) or not (code := insertions.indexed_by_batch(tree, call)):
            return None
        if self._chain.may_get_another_dataset_later():
            return None
        if not self._chain.is_shared():
            return _of(path, tree.replace(call, code))
        try:
            test, edits = self._chain.own_value("index_by_batch", "True", "False")
        except CannotTellApart:
            return None
        test = test.removeprefix("True if ").removesuffix(" else False") if not edits else test
        test = f"({test})" if " if " in test else test
        return Change([(path, tree.replace(call, f"({code} if {test} else {tree.code(call)})")), *edits])

    def call_on_model(self, method: str) -> Change | None:
        if not self._model_call:
            return None
        path, tree, line, model = self._model_call
        return _of(path, insertions.call_on_model(tree, line, model, method))

    def compile_model(self, options: str) -> Change | None:
        """Where it can, it compiles only the training step's call, as a trial may never reach the model's others.

        Before torch 2.14, `.compile()` skips torch's own modules, so for those there is no other way.
        """
        if not self._model_call:
            return None
        path, tree, line, model = self._model_call
        if edits := insertions.call_compiled(tree, line, model, options):
            return Change([(path, edit) for edit in edits])
        return None if self._layout.model_is_torchs else self.call_on_model(f"compile({options})")

    def may_keep_outputs(self) -> bool:
        """Beyond the model's next call. They are often read only after a trial has ended, at the end of an epoch."""
        if self._record.framework == "transformers" and (
            self.mentions("compute_metrics") or self.mentions(".predict(")
        ):
            return True  # the Trainer then collects the logits
        trees = [*self._trees_with(".append("), *self._trees_with(".extend(")]
        return any(keeps_an_output(tree, self._layout.model or "") for _, tree in trees)

    def autocast(self) -> Change | None:
        if not (self._layout.backward and (tree := self._tree(self._layout.backward))):
            return None
        if self._serves_other_models:
            return None
        path, line = self._layout.backward
        model_lines = [number for file, number in self._layout.model_stack if file == path]
        return _of(path, insertions.under_autocast(tree, line, model_lines))

    def set_threads(self, count: int) -> Change | None:
        calls = [
            (path, tree, call) for path, tree in self._trees_with("set_num_threads") for call in tree.find(cst.Call)
        ]
        if calls := [each for each in calls if called(each[2]) == "set_num_threads"]:
            path, tree, call = calls[0]
            given = next(iter(positional(call)), None)
            return (
                self._replace_value(path, tree, call, given, str(count), str(count))
                if given and not calls[1:]
                else None
            )
        place = self._layout.loop or self._layout.backward
        if not (place and (main := self._tree(place))):
            return None
        return _of(place[0], insertions.after_importing_torch(main, f"torch.set_num_threads({count})"))

    def mentions(self, text: str) -> bool:
        return any(text in self._variant.text(path) for path in self._files)

    def _has(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(self._variant.text(path)) for path in self._files)

    @cached_property
    def _model_call(self) -> tuple[str, Tree, int, str] | None:
        """The file and line at which the training step calls the model, and its name there."""
        if not (self._layout.model and self._layout.model_stack and (tree := self._tree(self._layout.model_stack[0]))):
            return None
        path, line = self._layout.model_stack[0]
        return None if self._serves_other_models else (path, tree, line, self._layout.model)

    @cached_property
    def _serves_other_models(self) -> bool:
        """Whether the line that calls the model is given others too, which no trial may reach."""
        if not (self._layout.model_stack and (tree := self._tree(self._layout.model_stack[0]))):
            return False
        calls = insertions.calls_at(tree, self._layout.model_stack[0][1])
        callers = Callers(map(self._variant.text, self._files))
        return any(callers.differ(tree, call.func) for call in calls if tree.code(call.func) == self._layout.model)

    @cached_property
    def _loader(self) -> _Call | None:
        for place in self._layout.loaders:
            if tree := self._tree(place):
                calls = [call for call in insertions.calls_at(tree, place[1]) if called(call).endswith("DataLoader")]
                if len(calls) > 1 and place == self._layout.loaders[0] and len(self._layout.made_beside) == len(calls):
                    calls = list(compress(sorted(calls, key=tree.end), self._layout.made_beside))
                if calls:
                    return (place[0], tree, calls[0]) if len(calls) == 1 else None
        return None

    @cached_property
    def _chain(self) -> CallChain | None:
        if not self._loader:
            return None
        path, tree, call = self._loader
        lines = range(tree.start(call)[0], tree.end(call)[0] + 1)
        stacks = (each for each in self._layout.loader_callers if each and each[0].place[0] == path)
        callers = next((each for each in stacks if each[0].place[1] in lines), [])
        return CallChain(Link(path, tree, call, callers), lambda file: self._tree((file, 0)), self._trees_with)

    def _place(self, path: str, tree: Tree, node: cst.CSTNode) -> str:
        return f"{file_name(path)}:{self._variant.original_line(path, tree.start(node)[0])}"

    def _tree(self, place: Place) -> Tree | None:
        return parse(self._variant.text(place[0])) if is_editable(place[0]) else None

    def _trees_with(self, text: str) -> list[tuple[str, Tree]]:
        texts = {path: self._variant.text(path) for path in self._files}
        return [(path, tree) for path, source in texts.items() if text in source and (tree := parse(source))]

    def _set(self, at: _Call | None, keyword: str, value: str, code: str, *, by_any_flag: bool = True) -> Change | None:
        """`value` is as a command line takes it, and `code` as the source does."""
        if at:
            path, tree, call = at
            if given := argument(call, keyword):
                return self._replace_value(path, tree, call, given, value, code)
            if len(positional(call)) <= _MOST_POSITIONAL and (edit := tree.set_keyword(call, keyword, code)):
                return _of(path, edit)
        names = (keyword, *_OTHER_NAMES.get(keyword, ())) if by_any_flag else ()
        return next(filter(None, (self._by_flag(name, value) for name in names)), None)

    def _replace_value(
        self, path: str, tree: Tree, call: cst.Call, given: cst.BaseExpression, value: str, code: str
    ) -> Change | None:
        origin = values.origin_of(tree, given)
        if is_literal(origin):
            is_shared = origin is not given and not values.is_used_once(tree, given, call)
            return _of(path, tree.replace(given if is_shared or code.strip('"') != value else origin, code))
        key = values.key_of(origin)
        if key and (by_flag := self._by_flag(key, value)):
            return by_flag
        where = self._place(path, tree, origin)
        return Change([(path, tree.replace(given, code))], to_set=f"Set {tree.code(origin)} to {value}, for {where}")

    def _by_flag(self, name: str, value: str) -> Change | None:
        """A flag that the command doesn't give gets a new default, which leaves it the user's to set."""
        flag = self._layout.flags.get(name)
        if not flag or not (flag.takes_value or value == "True"):
            return None
        longest = max(flag.names, key=len)
        words = (longest, value) if flag.takes_value else (longest,)
        is_given = any(word.startswith(tuple(flag.names)) for word in self._script)
        for path, tree in () if is_given or not flag.takes_value else self._trees_with(longest):
            if default := values.default_of_flag(tree, longest):
                code = value if value.isdecimal() or value == "True" else f'"{value}"'
                return Change([(path, tree.replace(default, code))], note=f"the default of {longest} becomes {value}")
        return Change(arguments=words, to_set=f"Pass {' '.join(words)}")


def _with_default_workers(tree: Tree, options: cst.BaseExpression, code: str) -> Edit:
    """A value that is put in the options later still wins."""
    return tree.replace(options, f'{{"num_workers": {code}, **{tree.operand(options)}}}')


def _with_other_workers(tree: Tree, options: cst.BaseExpression, code: str) -> Edit:
    return tree.replace(options, f'{{**{tree.operand(options)}, "num_workers": {code}}}')


def _of(path: str, edit: Edit | None) -> Change | None:
    return Change([(path, edit)]) if edit else None

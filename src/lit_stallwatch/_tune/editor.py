"""Turns one fix into a change of the script: an edit of its source, or else the flag or key that it takes."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.report import Site
from lit_stallwatch._source import insertions, values
from lit_stallwatch._source.kept_outputs import keeps_an_output
from lit_stallwatch._source.switches import is_literal, training_arguments
from lit_stallwatch._source.tree import Tree, argument, called, parse, positional
from lit_stallwatch._tune.record import Place, TrialRecord
from lit_stallwatch._tune.sources import Variant, is_editable
from lit_stallwatch._words import file_name

_Call = tuple[str, Tree, cst.Call]
_OTHER_NAMES = {"num_workers": ("workers", "n_workers")}  # that scripts often give the flag
_MOST_POSITIONAL = 3  # DataLoader's dataset, batch_size and shuffle. With more, a keyword might be given twice
# Workers that stay keep their copy of the dataset, and would miss such a change.
_CHANGES_A_DATASET = re.compile(r"(data_?set|_ds|_set|\bds)\w*\.(set_\w+\(|\w+\s*[-+*]?=[^=])", re.IGNORECASE)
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
        if keyword == "persistent_workers" and self._has(_CHANGES_A_DATASET):
            return None
        # The call or its value may serve another loader too, which a trial may never reach.
        if keyword == "num_workers" and self.mentions("IterableDataset") and not self.mentions("get_worker_info"):
            return None
        if self._record.framework == "transformers":
            return self.set_on_trainer(f"dataloader_{keyword}", str(value))
        code = str(value)
        if self._loader and keyword in ("persistent_workers", "prefetch_factor"):  # each raises with no workers
            _, tree, call = self._loader
            if (workers := argument(call, "num_workers")) and not is_literal(workers):
                has_workers = f"{tree.operand(workers)} > 0"
                code = has_workers if value is True else f"{value} if {has_workers} else None"
        change = self._set(self._loader, keyword, str(value), code)
        if not change and self._loader and keyword == "num_workers":
            return self._set_workers_in_options(*self._loader, code)
        return change

    def _set_workers_in_options(self, path: str, tree: Tree, call: cst.Call, code: str) -> Change | None:
        """For a loader that is made with `**options`."""
        options, given = insertions.unpacked_in(call), self._layout.given_workers
        if not options or len(positional(call)) > _MOST_POSITIONAL:
            return None
        if given is None:  # a default, so that a value which is put in the options later still wins
            return _of(path, tree.replace(options, f'{{"num_workers": {code}, **{tree.operand(options)}}}'))
        written = values.values_under_key(tree, "num_workers")
        if len(written) == 1 and tree.code(written[0]) == str(given):
            return _of(path, tree.replace(written[0], code))
        where = f"{file_name(path)}:{self._variant.original_line(path, tree.start(call)[0])}"
        return Change(
            [(path, tree.replace(options, f'{{**{tree.operand(options)}, "num_workers": {code}}}'))],
            to_set=f"Set num_workers to {code} in {tree.code(options)}, for {where}",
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
        if not self._loader or self._record.framework or any(self._trees_with("Accelerator")):
            return None  # they replace a loader's sampler to share it among ranks
        path, tree, call = self._loader
        return None if self._has(_READS_A_LOADER) else _of(path, insertions.index_by_batch(tree, call))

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
                self._replace_value(path, tree, given, "", str(count), str(count)) if given and not calls[1:] else None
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
        return path, tree, line, self._layout.model

    @cached_property
    def _loader(self) -> _Call | None:
        for place in self._layout.loaders:
            if tree := self._tree(place):
                calls = [call for call in insertions.calls_at(tree, place[1]) if called(call).endswith("DataLoader")]
                if calls:
                    return (place[0], tree, calls[0]) if len(calls) == 1 else None
        return None

    def _tree(self, place: Place) -> Tree | None:
        return parse(self._variant.text(place[0])) if is_editable(place[0]) else None

    def _trees_with(self, text: str) -> list[tuple[str, Tree]]:
        texts = {path: self._variant.text(path) for path in self._files}
        return [(path, tree) for path, source in texts.items() if text in source and (tree := parse(source))]

    def _set(self, at: _Call | None, keyword: str, value: str, code: str) -> Change | None:
        """`value` is as a command line takes it, and `code` as the source does."""
        if at:
            path, tree, call = at
            if given := argument(call, keyword):
                return self._replace_value(path, tree, given, keyword, value, code)
            if len(positional(call)) <= _MOST_POSITIONAL and (edit := tree.set_keyword(call, keyword, code)):
                return _of(path, edit)
        return next(
            filter(None, (self._by_flag(name, value) for name in (keyword, *_OTHER_NAMES.get(keyword, ())))), None
        )

    def _replace_value(
        self, path: str, tree: Tree, given: cst.BaseExpression, keyword: str, value: str, code: str
    ) -> Change | None:
        origin = values.origin_of(tree, given)
        if is_literal(origin):
            is_shared = origin is not given and not values.is_used_once(tree, given, keyword)
            return _of(path, tree.replace(given if is_shared or code.strip('"') != value else origin, code))
        key = values.key_of(origin)
        if key and (by_flag := self._by_flag(key, value)):
            return by_flag
        where = f"{file_name(path)}:{self._variant.original_line(path, tree.start(origin)[0])}"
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


def _of(path: str, edit: Edit | None) -> Change | None:
    return Change([(path, edit)]) if edit else None

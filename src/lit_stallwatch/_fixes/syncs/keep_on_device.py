"""Keeps a value on the GPU where it is only summed, kept for later or logged.

A Python float is a float64, so a sum in float64 is the same to the last bit, whatever the loss's own type. The
conversion also copies, so nothing that is kept can change with a parameter, or hold on to a larger tensor.
Later code that needs a Python number is edited to read one.
"""

from __future__ import annotations

from lit_stallwatch._evidence.user_code import UserCode
from lit_stallwatch._fixes.advice import Advice
from lit_stallwatch._fixes.syncs.sync_edit import SyncEdit
from lit_stallwatch._model.edit import Edit
from lit_stallwatch._model.journal import CallSite, Operand
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.numbers import is_plain_factor
from lit_stallwatch._source.steps import Steps
from lit_stallwatch._source.tree import (
    Tree,
    argument,
    called,
    cst,
    is_container,
    last_name,
    number_in,
    positional,
    receiver,
    string_in,
)
from lit_stallwatch._source.usage import downloads_in_background
from lit_stallwatch._source.variables import all_mentions

# These functions neither change a list nor keep it, so they can be given a copy.
_ONLY_READ_A_LIST = (
    "min", "max", "sorted", "list", "tuple", "set", "fromkeys", "enumerate", "zip", "print", "str", "format", "mean",
    "fmean", "nanmean", "average", "median", "std", "stdev", "var", "sum", "cumsum", "percentile", "convolve", "argmin",
    "argmax", "array", "asarray", "tensor", "Series", "DataFrame", "dump", "dumps", "save", "savetxt", "plot",
    "semilogy", "hist", "extend",
)  # fmt: skip
_TAKE_A_TENSOR_AS_A_NUMBER = ("float", "int", "isnan", "isinf", "isfinite")  # the last three are those of `math`
_DEFAULTS = {"list": "[]", "float": "0.0", "int": "0"}  # what a defaultdict starts with


class _Unsafe(Exception):
    """The code around the read doesn't show that an edit would keep its results."""


class KeepOnDevice(SyncEdit):
    name = "keep_on_device"
    advice = Advice(
        "a value is read back",
        "Keep the tensor, as a float64 copy, and read it with float() only where a number is needed, also in any other "
        "file that uses it.",
        "nothing",
        "total += loss.detach().double()\n# after the loop:\nmean = float(total) / steps",
        "That gains nothing if the number is needed at each step. Keys, indices, JSON and NumPy all need a number.",
    )

    def edits(self, tree: Tree, node: cst.BaseExpression, location: CallSite, code: UserCode) -> list[Edit] | None:
        try:
            _require(location.file.endswith(".py"))  # a notebook's other cells may use the value in unseen ways
            return _edits(tree, node, location.operands, code.callers)
        except _Unsafe:
            return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unsafe


def _edits(tree: Tree, node: cst.BaseExpression, operands: tuple[Operand, ...], callers: Callers) -> list[Edit]:
    _require(not downloads_in_background(tree) and not tree.has_name("ZeroDivisionError"))
    read, tensor = _whole_read(tree, node)
    _require(not callers.differ(tree, tensor, by_arguments=False))  # another caller may pass a number, or NumPy's
    dtypes = {operand.dtype for operand in operands}
    whole_number = called(read) == "item" and any("int" in dtype for dtype in dtypes)
    _require(
        called(read) == "float" or (dtypes and all(("int" if whole_number else "float") in each for each in dtypes))
    )
    if _is_logged(tree, read):
        _require(not whole_number)
        # Lightning would have made a float32 of the number.
        widened = "" if dtypes == {"float32"} else ".float()" if dtypes and "float64" not in dtypes else ".double()"
        return [_replace_read(tree, read, tensor, f"detach(){widened}")]
    # `double()` doesn't copy a tensor that is already a float64. `sum()` of its one element then makes a new scalar.
    is_new_scalar = operands and "float64" not in dtypes and all(operand.scalar for operand in operands)
    value = _with_arithmetic(tree, read)
    _require(value is read or not whole_number)
    variable, is_list = _destination_of(tree, value)
    later = _VariableUses(tree, variable, read, callers, is_list=is_list, whole_number=whole_number).edits()
    return [
        _replace_read(tree, read, tensor, "detach().double()" if is_new_scalar else "detach().double().sum()"),
        *later,
    ]


def _replace_read(tree: Tree, read: cst.Call, tensor: cst.BaseExpression, methods: str) -> Edit:
    """Returns the edit that replaces the read with `methods` called on its tensor."""
    first = tree.parent(tensor)
    if called(read) == "item" and isinstance(first, cst.Attribute):  # this keeps earlier line breaks and comments
        return Edit(tree.start(first.attr), tree.end(read), methods)
    return tree.replace(read, f"{tree.operand(tensor)}.{methods}")


def _whole_read(tree: Tree, node: cst.BaseExpression) -> tuple[cst.Call, cst.BaseExpression]:
    """Given any part of `x.detach().cpu().item()` or `float(x)`, returns the whole expression and `x`."""
    read = (tree.call_on(node) or tree.call_with(node)) if called(node) == "cpu" else node
    if not isinstance(read, cst.Call):
        raise _Unsafe
    is_float = isinstance(read.func, cst.Name) and called(read) == "float" and len(positional(read)) == 1
    tensor = read.args[0].value if is_float else receiver(read) if called(read) == "item" else None
    if tensor and not is_float and (outer := tree.call_with(read)) and tree.code(outer.func) == "float":
        read = outer
    while called(tensor) in ("cpu", "detach", "item") or (
        isinstance(tensor, cst.Attribute) and last_name(tensor) == "data"
    ):
        tensor = tensor.value if isinstance(tensor, cst.Attribute) else receiver(tensor)
    if tensor is None:
        raise _Unsafe
    return read, tensor


def _is_logged(tree: Tree, node: cst.CSTNode) -> bool:
    """Whether the node is the value in a LightningModule's `self.log("name", value)` or `log_dict({"name": value})`."""
    entry = tree.parent(node)
    table = tree.parent(entry) if isinstance(entry, cst.DictElement) and entry.value is node else None
    call, module = tree.call_with(table or node), tree.enclosing(node, cst.ClassDef)
    if not (
        call and module and called(call) == ("log_dict" if table else "log") and last_name(receiver(call)) == "self"
    ):
        return False
    methods = {method.name.value for method in tree.find(cst.FunctionDef, module)}
    is_lightning = called(call) not in methods and methods & {"training_step", "validation_step", "test_step"}
    return bool(is_lightning) and (bool(table) or argument(call, "value", 1) is node)


def _with_arithmetic(tree: Tree, node: cst.BaseExpression) -> cst.BaseExpression:
    """Returns the largest expression of `+`, `-`, `*` and `/` that the node is a term of, or else the node itself."""
    while isinstance(parent := tree.parent(node), cst.BinaryOperation) and _is_arithmetic(parent):
        node = parent
    return node


def _is_arithmetic(node: cst.BinaryOperation) -> bool:
    return isinstance(node.operator, cst.Add | cst.Subtract | cst.Multiply | cst.Divide)


def _terms_of(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(node, cst.BinaryOperation) and _is_arithmetic(node):
        return [*_terms_of(node.left), *_terms_of(node.right)]
    return [node]


def _destination_of(tree: Tree, value: cst.BaseExpression) -> tuple[cst.BaseExpression, bool]:
    """Returns the variable that the value goes into, and whether that is a list."""
    parent = tree.parent(value)
    if (call := tree.call_with(value)) and called(call) == "append" and (variable := receiver(call)):
        return variable, True
    if (
        isinstance(parent, cst.Element)
        and isinstance(items := tree.parent(parent), cst.List)
        and isinstance(statement := tree.parent(items), cst.AugAssign)
        and isinstance(statement.operator, cst.AddAssign)
    ):
        return statement.target, True
    if isinstance(parent, cst.AugAssign) and isinstance(parent.operator, cst.AddAssign | cst.SubtractAssign):
        return parent.target, False
    if isinstance(parent, cst.Assign) and len(parent.targets) == 1:
        target = parent.targets[0].target  # total = total + loss.item(), a moving average, or just the latest value
        own = [each for each in tree.mentions(target) if tree.within(each, value)]
        if isinstance(target, cst.Name | cst.Attribute) and all(_with_arithmetic(tree, each) is value for each in own):
            return target, False
    raise _Unsafe


class _VariableUses:
    """Checks and edits the file's other uses of a variable that will hold tensors in place of numbers."""

    def __init__(
        self,
        tree: Tree,
        variable: cst.BaseExpression,
        source: cst.BaseExpression,
        callers: Callers,
        *,
        is_list: bool,
        whole_number: bool,
    ) -> None:
        """`source` is the part of the statement that will be a tensor."""
        self._tree, self._is_list, self._whole_number = tree, is_list, whole_number
        self._callers = callers
        self._statement = tree.enclosing(source, cst.Assign, cst.AugAssign, cst.Expr) or source
        self._steps = Steps(tree, self._statement)
        # The values that the variable is given at the start, or is reset to.
        self._starts: list[cst.BaseExpression] = []
        self._mentions = self._entries(variable) if isinstance(variable, cst.Subscript) else self._mentions_of(variable)
        factors = [each for each in _terms_of(_with_arithmetic(tree, source)) if each not in (source, *self._mentions)]
        _require(all(is_plain_factor(tree, each) for each in factors))
        others = [each for each in self._mentions if not tree.within(each, self._statement)]
        self._other_mentions = {each: tree.assigned_value(each) for each in others}
        self._overwrites = isinstance(self._statement, cst.Assign) and len(others) == len(self._mentions) - 1

    def edits(self) -> list[Edit]:
        """Returns the edits that those uses need. Raises `_Unsafe` if one of them can't be shown to keep its result."""
        tree, others = self._tree, self._other_mentions
        # `total = total / count` gives a number again, once its own mention of `total` has been edited.
        self._starts += [
            value for value in others.values() if value and not any(tree.within(each, value) for each in others)
        ]
        _require((self._starts or (self._overwrites and self._steps.body)) and all(map(self._is_empty, self._starts)))
        _require(not (self._overwrites and self._whole_number))  # the number may be used as a key or an index
        is_attribute = not isinstance(self._mentions[0], cst.Name)
        # The attribute is never read here, so another file probably reads it.
        _require(not (self._overwrites and is_attribute and all(others.values())))
        _require(not any(self._steps.always_run(each) for each, value in others.items() if value))
        return [edit for each, value in others.items() if not value for edit in self._edits_of(each)]

    def _mentions_of(self, variable: cst.BaseExpression) -> list[cst.BaseExpression]:
        if not (mentions := all_mentions(self._tree, variable, self._callers)):
            raise _Unsafe
        return mentions

    def _entries(self, entry: cst.Subscript) -> list[cst.BaseExpression]:
        """Returns every use of an entry such as `history["loss"]`, and notes its initial values.

        The dictionary must be made in this file, and only ever be used with literal keys.
        """
        key, found = _key_of(entry), []
        _require(key)
        for table in self._mentions_of(entry.value):
            parent = self._tree.parent(table)
            if isinstance(value := self._tree.assigned_value(table), cst.Dict):
                items = [each for each in value.elements if isinstance(each, cst.DictElement)]
                self._starts += [item.value for item in items if string_in(item.key) == key]
            elif isinstance(value, cst.Call) and called(value) == "defaultdict" and len(value.args) == 1:
                default = _DEFAULTS.get(last_name(value.args[0].value))
                self._starts.append(cst.parse_expression(default) if default else value)
            elif isinstance(parent, cst.Subscript) and _key_of(parent):
                found += [parent] if _key_of(parent) == key else []
            else:
                raise _Unsafe
        return list(found)

    def _is_empty(self, value: cst.BaseExpression) -> bool:
        """Whether the value is a plain start for the variable: an empty list, or a literal number."""
        if self._is_list:
            return (isinstance(value, cst.List) and not value.elements) or self._tree.code(value) == "list()"
        return number_in(value) is not None

    @property
    def _number(self) -> str:
        """The name of the Python type that the variable's values had before the edit."""
        all_whole = self._whole_number and not any(isinstance(each, cst.Float) for each in self._starts)
        return "int" if all_whole else "float"

    def _edits_of(self, mention: cst.BaseExpression) -> list[Edit]:
        parent = self._tree.parent(mention)
        _require(not self._tree.is_bound_unseen(mention))
        if isinstance(parent, cst.AugAssign) and parent.target is mention:
            return self._edits_of_update(parent)
        if isinstance(parent, cst.Del | cst.AnnAssign):
            return []
        return self._edits_of_list(mention) if self._is_list else self._edits_of_number(mention)

    def _edits_of_update(self, update: cst.AugAssign) -> list[Edit]:
        """Returns the edits for another statement that updates the variable in place, such as `total /= count`."""
        tree = self._tree
        if isinstance(update.operator, cst.AddAssign) and (
            self._is_list or (self._steps.body and tree.within(update, self._steps.body))
        ):
            _require(self._is_list or is_plain_factor(tree, update.value))
            _require(not self._whole_number)  # what else is added may be no whole number
            return []
        # An update in place would fail on a tensor that was made in inference mode, so it becomes an assignment.
        _require(not self._is_list and not self._steps.always_run(update))
        name, sign = tree.code(update.target), tree.code(update.operator).strip().removesuffix("=")
        _require(not self._whole_number or sign == "/")
        self._whole_number = False  # after this division the variable holds a float
        return [tree.replace(update, f"{name} = float({name}) {sign} {tree.operand(update.value)}")]

    def _edits_of_list(self, mention: cst.BaseExpression) -> list[Edit]:
        tree, parent = self._tree, self._tree.parent(mention)
        method, function = tree.call_on(mention), tree.call_with(mention)
        if called(method) in ("append", "clear") or called(function) == "len" or self._reads_each_item(mention):
            return []
        if isinstance(parent, cst.If):
            return []
        if isinstance(parent, cst.Subscript):
            _require(not tree.assigned_value(parent) and not isinstance(tree.parent(parent), cst.Del | cst.AugAssign))
            if isinstance(parent.slice[0].slice, cst.Index):
                return self._edits_of_number(parent)
            mention, function = parent, tree.call_with(parent)
        # Reading a whole list of tensors is slow, so it must not happen in the steps, even now and then.
        _require(not method and not self._steps.reach(mention))
        if function and called(function) == "sum" and isinstance(function.func, cst.Name):
            return self._edits_of_number(function)
        is_slice = mention not in self._mentions  # a slice is already a copy
        _require(is_slice or self._is_only_read(mention))
        return [self._converted(mention, f"[{self._number}(value) for value in {tree.code(mention)}]")]

    def _is_only_read(self, items: cst.BaseExpression) -> bool:
        """Whether a copy of the list would do here."""
        tree = self._tree
        functions = {tree.enclosing(each, cst.FunctionDef) for each in self._mentions}
        is_local = isinstance(items, cst.Name) and len(functions) == 1
        node: cst.CSTNode = items
        while (parent := tree.parent(node)) and is_container(parent):
            node = parent
        if isinstance(parent, cst.Return):
            return is_local  # once the function has returned, nothing can add to the list
        only_reads = isinstance(parent, cst.For | cst.CompFor | cst.FormattedStringExpression)
        return only_reads or called(tree.call_with(node)) in _ONLY_READ_A_LIST

    def _converted(self, node: cst.BaseExpression, text: str) -> Edit:
        field = self._tree.enclosing(node, cst.FormattedStringExpression)
        _require(not (field and field.equal))  # f"{total=}" prints its own source
        return self._tree.replace(node, text)

    def _reads_each_item(self, mention: cst.BaseExpression) -> bool:
        """Whether the list is already converted outside the steps, as in `[float(each) for each in losses]`."""
        loop = self._tree.parent(mention)
        item = getattr(self._tree.parent(loop), "elt", None) if isinstance(loop, cst.CompFor) else None
        reads = isinstance(loop, cst.CompFor) and item and self._tree.code(item) == f"float({last_name(loop.target)})"
        return bool(reads) and not self._steps.reach(mention)

    def _edits_of_number(self, number: cst.BaseExpression) -> list[Edit]:
        tree = self._tree
        # Whatever has its attributes used was probably not a plain number.
        _require(not isinstance(tree.parent(_with_arithmetic(tree, number)), cst.Attribute))
        if self._steps.always_run(number):  # to read it here would only move the sync
            return self._edits_where_it_goes(number)
        if self._takes_a_tensor(number, self._whole_number):
            return []
        return [self._converted(number, f"{self._number}({tree.code(number)})")]

    def _edits_where_it_goes(self, number: cst.BaseExpression) -> list[Edit]:
        """Returns the edits for a variable such as `value = loss.item()`, which is then summed or appended."""
        tree, value = self._tree, _with_arithmetic(self._tree, number)
        # `+=` changes a tensor in place, and with it what was kept.
        updates = [each for each in map(tree.parent, self._mentions) if isinstance(each, cst.AugAssign)]
        _require(self._overwrites and not any(each.target in self._mentions for each in updates))
        _require(not isinstance(tree.parent(value), cst.Assign))
        variable, is_list = _destination_of(tree, value)
        return _VariableUses(tree, variable, number, self._callers, is_list=is_list, whole_number=False).edits()

    def _takes_a_tensor(self, number: cst.BaseExpression, whole_number: bool, *, follow: bool = True) -> bool:
        """Whether what is done with the number gives the same result for a float64 scalar."""
        tree = self._tree
        value = _with_arithmetic(tree, number)
        parent, call = tree.parent(value), tree.call_with(value)
        if call and called(call) in _TAKE_A_TENSOR_AS_A_NUMBER and last_name(receiver(call)) in ("", "math"):
            return True
        if whole_number and not (isinstance(value, cst.BinaryOperation) and isinstance(value.operator, cst.Divide)):
            return False
        if isinstance(parent, cst.FormattedStringExpression):
            return parent.conversion is None and parent.equal is None
        if call:
            return (called(call) == "format" and ":." in (string_in(receiver(call)) or "")) or _is_logged(tree, value)
        if follow and value is not number and isinstance(parent, cst.Assign) and len(parent.targets) == 1:
            target = parent.targets[0].target  # mean = total / count
            uses = [each for each in tree.mentions(target) if not tree.assigned_value(each)]
            is_other_variable = isinstance(target, cst.Name) and target not in self._mentions
            return is_other_variable and all(self._takes_a_tensor(each, False, follow=False) for each in uses)
        return False


def _key_of(entry: cst.Subscript) -> str | None:
    index = entry.slice[0].slice
    return string_in(index.value) if len(entry.slice) == 1 and isinstance(index, cst.Index) else None

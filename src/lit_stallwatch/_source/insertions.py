"""Edits that only `tune` makes: they need to know where the model and the loader are, and a trial to check them."""

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._source.switches import last_import_with_torch
from lit_stallwatch._source.tree import Tree, argument, called, last_name, positional, receiver
from lit_stallwatch._source.values import origin_of


def calls_at(tree: Tree, line: int) -> list[cst.Call]:
    return [call for call in tree.find(cst.Call) if tree.start(call)[0] <= line <= tree.end(call)[0]]


def unpacked_in(call: cst.Call) -> cst.BaseExpression | None:
    """The `options` of `**options`, if the call unpacks nothing else."""
    unpacked = [each for each in call.args if each.star]
    return unpacked[0].value if [each.star for each in unpacked] == ["**"] else None


def position_of(function: cst.FunctionDef, parameter: cst.Param) -> int | None:
    """Its place among a call's positional arguments."""
    by_position = [*function.params.posonly_params, *function.params.params]
    by_position = [each for each in by_position if each.name.value not in ("self", "cls")]
    return by_position.index(parameter) if parameter in by_position else None


def with_parameter(tree: Tree, function: cst.FunctionDef, code: str) -> Edit | None:
    """Adds one that has a default, after all that a caller may give by position."""
    parameters = function.params
    earlier = [*parameters.params, parameters.star_arg, *parameters.kwonly_params]
    if not (last := next((each for each in reversed(earlier) if isinstance(each, cst.Param)), None)):
        return None
    part = last.default or (last.annotation.annotation if last.annotation else last.name)
    end = tree.end(part.rpar[-1] if part.rpar else part)
    return Edit(end, end, f", {code}")


def call_on_model(tree: Tree, line: int, model: str, method: str) -> Edit | None:
    """Adds `model.method` after the last assignment to the model that is called, as `model`, at `line`."""
    variable = next((call.func for call in calls_at(tree, line) if tree.code(call.func) == model), None)
    if model == "self":  # a LightningModule, which is made just before it is given to `fit`
        fitted = [argument(call, "model", 0) for call in tree.calls_to("fit")]
        variable = fitted[0] if len(fitted) == 1 else None
    if variable and not tree.values_of(variable):
        variable = origin_of(tree, variable, hops=1)
    if not isinstance(variable, cst.Name | cst.Attribute):
        return None
    ends = _end_of_making(tree, variable)
    return line_after(tree, ends, f"{tree.code(variable)}.{method}") if ends else None


def call_compiled(tree: Tree, line: int, model: str, options: str) -> list[Edit]:
    """Has `line` call a compiled stand-in. The model keeps its name, so that it is saved with the same keys."""
    variable = next((call.func for call in calls_at(tree, line) if tree.code(call.func) == model), None)
    stand_in = f"compiled_{model}"
    if not (isinstance(variable, cst.Name) and tree.imports_torch()) or tree.has_name(stand_in):
        return []
    # A model that is assigned twice may be replaced after the stand-in has been made.
    if len(tree.values_of(variable)) != 1 or any(map(tree.is_bound_unseen, tree.mentions(variable))):
        return []
    if not (ends := _end_of_making(tree, variable)):
        return []
    arguments = ", ".join(filter(None, [model, options]))
    return [line_after(tree, ends, f"{stand_in} = torch.compile({arguments})"), tree.replace(variable, stand_in)]


def _end_of_making(tree: Tree, variable: cst.Name | cst.Attribute) -> cst.CSTNode | None:
    """The statement after which the variable has its last value."""
    name = tree.code(variable)
    targets = [each for each in tree.mentions(variable) if tree.assigned_value(each) and tree.code(each) == name]
    if owner := tree.enclosing(variable, cst.ClassDef) if isinstance(variable, cst.Attribute) else None:
        targets = [each for each in targets if tree.within(each, owner)] or targets
    statements = [tree.enclosing(each, cst.SimpleStatementLine) for each in targets]
    if not statements or not (last := statements[-1]):
        return None
    # After the whole `if`, where the model is made in one of its branches.
    ends: cst.CSTNode = last
    for outer in tree.ancestors(last):
        if isinstance(outer, cst.FunctionDef) or tree.within(variable, outer):
            break
        ends = outer if isinstance(outer, cst.If) and not isinstance(tree.parent(outer), cst.If) else ends
    return ends


def line_after(tree: Tree, statement: cst.CSTNode, code: str) -> Edit:
    end = tree.end(statement)[0], len(tree.lines[tree.end(statement)[0] - 1])
    return Edit(end, end, f"\n{_indentation(tree, statement)}{code}")


def after_importing_torch(tree: Tree, code: str) -> Edit | None:
    last = last_import_with_torch(tree)
    return line_after(tree, last, code) if last else None


def under_autocast(tree: Tree, backward_line: int, model_lines: list[int]) -> Edit | None:
    """Puts the statements from the model's call to the loss under autocast, if they are in the block of `backward`."""
    call = next((each for each in calls_at(tree, backward_line) if called(each) == "backward"), None)
    loss, block = receiver(call), call and tree.enclosing(call, cst.IndentedBlock)
    # NumPy has no bfloat16, and a line that needs it may run only long after a trial has ended.
    if not (isinstance(loss, cst.Name) and block and tree.imports_torch()) or tree.has_name("numpy", "autocast"):
        return None
    before = [each for each in block.body if tree.end(each)[0] < backward_line]
    assigned = [each for each in tree.mentions(loss) if tree.assigned_value(each)]
    first = next((each for each in before if any(_spans(tree, each, line) for line in model_lines)), None)
    last = next((each for each in reversed(before) if any(tree.within(name, each) for name in assigned)), None)
    if not (first and last) or tree.start(first) > tree.start(last):
        return None
    start, end = tree.start(first)[0], tree.end(last)[0]
    lines, indentation = tree.lines[start - 1 : end], _indentation(tree, first)
    if any(quotes in line for line in lines for quotes in ('"""', "'''")):  # indenting would change the string
        return None
    deeper = indentation.removeprefix(_indentation(tree, tree.parent(block) or block))
    opening = f'{indentation}with torch.autocast("cuda", dtype=torch.bfloat16):'
    text = "\n".join([opening, *(line and deeper + line for line in lines)])
    return Edit((start, 0), (end, len(lines[-1])), text)


def indexed_by_batch(tree: Tree, loader: cst.Call) -> str | None:
    """The code of a DataLoader that gives its TensorDataset all of a batch's indices at once.

    The loader's own `batch_size`, `sampler` and `batch_sampler` become something else.
    """
    dataset, size = argument(loader, "dataset", 0), argument(loader, "batch_size", 1)
    keywords = {last_name(each.keyword): each.value for each in loader.args if each.keyword}
    is_simple = len(positional(loader)) <= 2 and not any(each.star for each in loader.args)
    is_simple &= keywords.keys() <= {"dataset", "batch_size", "shuffle", "drop_last", "pin_memory", "num_workers"}
    if not (is_simple and dataset and size and not tree.find(cst.Call, dataset) and tree.imports_torch()):
        return None
    shuffle = tree.operand(keywords["shuffle"]) if "shuffle" in keywords else "False"
    shuffled, in_order = (
        f"torch.utils.data.{order}Sampler({tree.code(dataset)})" for order in ("Random", "Sequential")
    )
    samples = {"True": shuffled, "False": in_order}.get(shuffle, f"{shuffled} if {shuffle} else {in_order}")
    drop_last = tree.code(keywords["drop_last"]) if "drop_last" in keywords else "False"
    kept = [f"{name}={tree.code(value)}" for name, value in keywords.items() if name in ("pin_memory", "num_workers")]
    sampler = f"sampler=torch.utils.data.BatchSampler({samples}, {tree.code(size)}, drop_last={drop_last})"
    outer = _indentation(tree, loader)
    inner = outer + ("\t" if "\t" in outer else "    ")
    lines = [f"{inner}{each},\n" for each in (tree.code(dataset), sampler, "batch_size=None", *kept)]
    return f"{tree.code(loader.func)}(\n{''.join(lines)}{outer})"


def _spans(tree: Tree, node: cst.CSTNode, line: int) -> bool:
    return tree.start(node)[0] <= line <= tree.end(node)[0]


def _indentation(tree: Tree, node: cst.CSTNode) -> str:
    line = tree.lines[tree.start(node)[0] - 1]
    return line[: len(line) - len(line.lstrip())]

"""Finds the lines at which a script makes a setting, or where one would go, and the edits that are safe there."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from lit_stallwatch._model.edit import Edit
from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.fused_optimizer import fuse
from lit_stallwatch._source.tree import Tree, argument, called, last_name, number_in, string_in

_TRAINING_ARGUMENTS = re.compile(r"\w*TrainingArguments")
_OFF = ("False", "None", "0", '"0"', "'0'")
# For each switch: the functions that take it, the keywords that do, and the end of what it is assigned to.
_SWITCHES = {
    "anomaly_mode": (("set_detect_anomaly", "detect_anomaly"), ("detect_anomaly",), None),
    "launch_blocking": ((), (), r"""\[["']CUDA_LAUNCH_BLOCKING["']\]"""),
    "cudnn_benchmark": ((), ("benchmark",), r"cudnn\.benchmark"),
    "deterministic": (
        ("use_deterministic_algorithms",),
        ("deterministic", "full_determinism"),
        r"cudnn\.deterministic",
    ),
}


class Found(NamedTuple):
    node: cst.CSTNode
    edit: Edit | None  # None if none is safe
    is_new_line: bool = False  # the node is only where the setting would go


def find(
    tree: Tree, subject: str, framework: str | None, *, bfloat16: bool, optimizer: str, may_resume: bool
) -> Iterator[Found]:
    """`subject` is a finding's, or "cuda_graphs". `optimizer` names the class that the job was seen to use."""
    if subject in _SWITCHES:
        yield from _switch_off(tree, *_SWITCHES[subject])
    elif subject == "threads":
        yield from (Found(call, None) for call in tree.calls_to("set_num_threads"))
    elif subject == "attention":
        eager = [each for each in tree.find(cst.Arg) if last_name(each.keyword) == "attn_implementation"]
        yield from (
            Found(each, tree.replace(each.value, '"sdpa"')) for each in eager if string_in(each.value) == "eager"
        )
    elif subject == "tf32" and framework != "transformers":
        yield from _tf32(tree)
    elif subject == "fused_optimizer" and (own := tree.calls_to(optimizer)):
        yield from (Found(*fuse(tree, call, may_resume=may_resume)) for call in own)
    elif keyword := trainer_keywords(framework, bfloat16, optimizer).get(subject):
        trainers = tree.calls_to("Trainer") if framework == "lightning" else training_arguments(tree)
        # The Hugging Face Trainer makes its optimizer itself, and gives it no hook.
        has_edit = keyword[1] and not (subject == "fused_optimizer" and may_resume)
        yield from (Found(call, _set(tree, call, *keyword) if has_edit else None) for call in trainers)


def trainer_keywords(framework: str | None, bfloat16: bool, optimizer: str) -> dict[str, tuple[str, str]]:
    """The keyword and its value. With no value, the line is only shown."""
    if framework == "lightning":
        return {
            "mixed_precision": ("precision", '"bf16-mixed"' if bfloat16 else '"16-mixed"'),
            "unused_gpu": ("accelerator", ""),
        }
    if framework != "transformers":
        return {}
    return {
        "tf32": ("tf32", "True"),
        "mixed_precision": ("bf16" if bfloat16 else "fp16", "True"),
        "fused_optimizer": ("optim", '"adamw_torch_fused"' if optimizer == "AdamW" else ""),
        "compile": ("torch_compile", "True"),
        "cuda_graphs": ("torch_compile_mode", '"reduce-overhead"'),  # which turns compiling on too
        "unused_gpu": ("use_cpu", ""),
    }


def training_arguments(tree: Tree) -> list[cst.Call]:
    return [call for call in tree.find(cst.Call) if _TRAINING_ARGUMENTS.fullmatch(called(call))]


def _set(tree: Tree, call: cst.Call, keyword: str, value: str) -> Edit | None:
    """A value that comes from a variable or a config is never written over."""
    if (given := argument(call, keyword)) and not is_literal(given):
        return None
    if argument(call, "plugins"):  # a precision plugin and `precision` can't both be given
        return None
    return tree.set_keyword(call, keyword, value)


def is_literal(node: cst.CSTNode) -> bool:
    return last_name(node) in ("True", "False", "None") or string_in(node) is not None or number_in(node) is not None


def _switch_off(
    tree: Tree, functions: tuple[str, ...], keywords: tuple[str, ...], target: str | None
) -> Iterator[Found]:
    values: list[tuple[cst.CSTNode, cst.BaseExpression | None]] = []
    for call in tree.find(cst.Call):
        if called(call) in functions:
            values.append((call, argument(call, "mode", 0) if called(call) != "detect_anomaly" else None))
        elif called(call) == "Trainer" or _TRAINING_ARGUMENTS.fullmatch(called(call)):
            values += [(given, given) for keyword in keywords if (given := argument(call, keyword))]
    for assignment in tree.find(cst.Assign) if target else ():
        if any(re.search(f"{target}$", tree.code(each.target)) for each in assignment.targets):
            values.append((assignment, assignment.value))
    for node, value in values:
        if value is None or not is_literal(value):
            yield Found(node, None)
        elif tree.code(value) not in _OFF:
            yield Found(node, tree.replace(value, '"0"' if string_in(value) == "1" else "False"))


def _tf32(tree: Tree) -> Iterator[Found]:
    """A line that sets the precision would undo one that is added, and is the user's choice, so it is only shown."""
    calls = tree.calls_to("set_float32_matmul_precision")
    against = [
        Found(call, None) for call in calls if string_in(argument(call, "precision", 0)) not in ("high", "medium")
    ]
    for assignment in tree.find(cst.Assign):
        if re.search(r"matmul\.(allow_tf32|fp32_precision)$", tree.code(assignment.targets[0].target)):
            against.append(Found(assignment, None))
    yield from against
    if not against and (line := last_import_with_torch(tree)):
        end = tree.end(line)[0], len(tree.lines[tree.end(line)[0] - 1])
        yield Found(line, Edit(end, end, '\n\ntorch.set_float32_matmul_precision("high")'), is_new_line=True)


def last_import_with_torch(tree: Tree) -> cst.SimpleStatementLine | None:
    """The last of the imports that follow `import torch` at the top level, with nothing else between them."""
    last = None
    for statement in (each for each in tree.find(cst.SimpleStatementLine) if isinstance(tree.parent(each), cst.Module)):
        if last and not isinstance(statement.body[0], cst.Import | cst.ImportFrom):
            break
        if last or tree.code(statement.body[0]) == "import torch":
            last = statement
    return last


def count_uses(tree: Tree, node: cst.CSTNode, optimizer: str, callers: Callers) -> float:
    """For how many sets of weights the code in `node` makes an optimizer."""
    weights = [argument(call, "params", 0) for call in tree.find(cst.Call, node) if called(call) == optimizer]
    return max((callers.count(tree, each) for each in weights if each), default=1)


def _has_run(tree: Tree, node: cst.CSTNode, lines: set[int], *kinds: type[cst.CSTNode]) -> bool:
    """Whether one of `lines` is in the nearest function or class of those `kinds` around the node."""
    scope = tree.enclosing(node, *kinds)
    return scope is not None and any(tree.start(scope)[0] <= line <= tree.end(scope)[0] for line in lines)


def likeliest(found: list[tuple[str, Tree, Found]], ran: dict[str, set[int]]) -> list[tuple[str, Tree, Found]]:
    """Of several, those nearest to the lines that were seen to run: in their function, class, or file."""
    tests = [
        lambda file, tree, node: _has_run(tree, node, ran.get(file, set()), cst.FunctionDef),
        lambda file, tree, node: _has_run(tree, node, ran.get(file, set()), cst.ClassDef),
        lambda file, tree, node: file in ran and not tree.enclosing(node, cst.FunctionDef),
        lambda file, tree, node: file in ran,
    ]
    nearer = ([each for each in found if test(each[0], each[1], each[2].node)] for test in tests)
    return next(filter(None, nearer), found)

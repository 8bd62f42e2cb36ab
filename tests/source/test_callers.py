"""Whether an expression depends on a parameter for which the callers pass different things."""

import pytest

from lit_stallwatch._source.callers import Callers
from lit_stallwatch._source.tree import parse

MOVE = "def move(x, place='cuda'):\n    return x.to(place)\n"
MOVER = (
    "class Mover:\n    def __init__(self, place):\n        self.place = place\n"
    "    def move(self, x):\n        return x.to(self.place)\n"
)
PASSED_ON = "def train(args):\n    move(a, args.place)\ndef test(args):\n    move(b, args.place)\n"


def differ(helper, other="", **options):
    tree = parse(helper)
    return Callers([parse(f"from tools import *\n{other}")], **options).differ(
        tree, tree.calls_to("to")[0].args[0].value
    )


@pytest.mark.parametrize(
    ("helper", "other", "twin"),
    [
        (MOVE, "move(a, gpu)\nmove(b, home)", "move(a, gpu)\nmove(b, place=gpu)"),
        (MOVE, "move(a)\nmove(b, 'cpu')", "move(a)\nmove(b, 'cuda')"),
        (MOVE + "move(a, gpu)", "import tools\ntools.move(b, home)", "piece.move(b, home)"),
        (MOVE + "move(a, gpu)", "from tools import move as put\nput(b, home)", "from tools import move\nput(b, home)"),
        (MOVE + "move(a, gpu)", "move(*given)", "for move in moves:\n    print(move)"),
        (MOVE + "move(a, gpu)", "partial(move, place=home)", "partial(move, place=gpu)"),
        (MOVE + "move(a, gpu)", "map(move, rows, places)", "search(move=1)"),
        (MOVE, "for at in (gpu, home):\n    move(a, at)", "for a in (b, c):\n    move(a, at)"),
        (MOVE + PASSED_ON, "train(one)\ntest(other)", "train(one)\ntest(one)"),
        (
            "class Mover:\n    def move(self, x, place):\n        return x.to(place)\nMover().move(a, gpu)",
            "it = Mover()\nit.move(a, home)",
            "it = Piece()\nit.move(a, home)",
        ),
        (MOVER, "Mover(gpu)\nMover(home)", "Mover(gpu).move(a)\nMover(gpu).move(b)"),
        (
            "def move(x, name):\n    place = device(name)\n    return x.to(place) if x else move(x[0], name)\n",
            "move(a, 'cuda')\nmove(a, 'cpu')",
            "move(a, 'cuda')\nmove(b, 'cuda')",
        ),
    ],
)
def test_callers_in_any_file_are_compared(helper, other, twin):
    assert differ(helper, other) and not differ(helper, twin)


def test_with_files_missing_any_parameter_may_differ():
    assert differ(MOVE, complete=False) and not differ("x.to(place)", complete=False)


@pytest.mark.parametrize(("value", "is_of_that_kind"), [("given[0].sum()", True), ("model(given).sum()", False)])
def test_what_a_call_returns_may_be_taken_to_be_of_one_kind(value, is_of_that_kind):
    tree = parse(f"def note(given):\n    loss = {value}\n    loss.item()\nnote(a)\nnote(b)\n")
    (read,) = tree.calls_to("item")

    assert Callers().differ(tree, read) and Callers().differ(tree, read, by_arguments=False) == is_of_that_kind

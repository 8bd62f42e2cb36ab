import pytest

from lit_stallwatch._source.loop_limits import new_limit
from lit_stallwatch._source.variant import Variant

LOOP = """\
for epoch in range(90):
    for step, batch in enumerate(loader):
        model(batch).backward()
        if step == args.most:
            break
    for batch in validation:
        pass
"""


def form(name, **files):
    return Variant(edited={f"{path}.py": text for path, text in files.items()}, name=name)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("range(90)", "range(45)", 1),
        ("(loader)", "(itertools.islice(loader, 500))", 2),
        ("args.most", "args.most or step > 500", 4),
        ("    for batch in v", "    if loss < 0.1:\n        break\n    for batch in v", 6),
        ("step", "number", None),
        ("(loader)", "(tqdm(loader, mininterval=10))", None),
        ("enumerate(loader)", "enumerate(range(0, len(rows), 64))", None),
        ("pass", "if tired:\n            break", None),
        ("        if step == args.most:\n            break\n", "", None),
        ("pass", "no Python", None),
    ],
)
def test_only_a_new_limit_on_the_training_counts(old, new, line):
    found = new_limit(form("after", train=LOOP.replace(old, new)), form("before", train=LOOP))

    assert found == (line and f"train.py:{line}")


def test_a_loop_may_move_to_another_file():
    assert new_limit(form("after", train="import loop", loop=LOOP), form("before", train=LOOP)) is None

"""The advice suits the operation, and an edited line is one that works."""

import pytest

from lit_stallwatch._model.run import Location
from lit_stallwatch._rules import operations
from lit_stallwatch._rules.advice import Cause, advise, site_of

METRICS = ("lightning/pytorch/trainer/connectors/logger_connector/result.py:1 in metrics",)
NUMBER = ("lightning/pytorch/core/module.py:1 in __to_tensor",)
TRANSFER = ("lightning/pytorch/core/hooks.py:1 in transfer_batch_to_device",)


def cause(line, op=None, library=(), expression=None):
    return Cause(Location("train.py", 1, line, expression, library=library), op)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize(
    ("line", "op", "advice"),
    [
        ("norm = torch.linalg.norm(g).item()", "aten::item", operations.READ),
        ("x = (F.one_hot(y, 10) * p).sum().item()", "aten::item", operations.READ),
        ("x = synchronized_loss.item()", "aten::item", operations.READ),
        ("if torch.linalg.norm(g) > 1:", "aten::is_nonzero", operations.BRANCH),
        ("if loss.item() > 10:", "aten::item", operations.BRANCH),
        ("if loss.isnan():", "aten::is_nonzero", operations.NOT_FINITE),
        ("for i in range(n.item()):", "aten::item", operations.SIZE),
        ("log.info('%f', loss.item())", "aten::item", operations.PRINT),
        ("score = f1(y.cpu().numpy())", "aten::to", operations.DOWNLOAD),
        ("x = x.to(device)", "aten::to", operations.UPLOAD),
        ("w = torch.tensor(weights, device=d)", "aten::to", operations.FROM_PYTHON),
    ],
)
def test_the_advice(line, op, advice, traced):
    assert advise(cause(line, op if traced else None)) is advice


@pytest.mark.parametrize(
    ("line", "library", "edited"),
    [
        ("self.losses.append(loss.item())  # for the plot", (), "self.losses.append(loss.detach())"),
        ("total += loss.detach().item() * len(batch)", (), "total += loss.detach() * len(batch)"),
        ("x = float(a - b) * int(size)", (), "x = (a - b).detach() * int(size)"),
        ("x = f(loss.item())", (), None),
        ("word = vocabulary[index.item()]", (), None),
        ("score = f1(y.cpu().numpy())", (), None),
        (
            "x, y = x.to(device), y.to(device)",
            (),
            "x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)",
        ),
        ("s = torch.tensor(2.0, device=d)", (), "s = torch.full((), 2.0, device=d)"),
        ("w = torch.tensor(weights, device=d)", (), None),
        ("self.log('a', a, prog_bar=True)", METRICS, "self.log('a', a, prog_bar=False)"),
        ("self.log('a', a, prog_bar=bool(x))", METRICS, None),
        ("self.log('a', rate)", NUMBER, "self.log('a', torch.full((), rate, device=self.device))"),
        ("return DataLoader(data, 32)", TRANSFER, "return DataLoader(data, 32, pin_memory=True)"),
        ("return DataLoader(data, 32,)", TRANSFER, None),
        ("trainer.fit(model, DataLoader(data))", TRANSFER, None),
    ],
)
def test_a_line_is_edited_only_where_that_is_safe(line, library, edited):
    found = cause(line, library=library)

    assert site_of(found).replacement == (edited or advise(found).code)

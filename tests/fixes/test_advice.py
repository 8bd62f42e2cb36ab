"""The advice suits the operation."""

import pytest

from lit_stallwatch._advice import operations
from lit_stallwatch._advice.choose import Sync, advise
from lit_stallwatch._model.journal import CallSite


def cause(line, op):
    return Sync(CallSite("train.py", 1, line), op)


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

"""The advice suits the operation."""

import pytest

from lit_stallwatch._evidence.syncs import Sync
from lit_stallwatch._fixes.syncs import operations
from lit_stallwatch._fixes.syncs.choose import advise
from lit_stallwatch._fixes.syncs.keep_on_device import KeepOnDevice
from lit_stallwatch._fixes.syncs.make_on_device import MakeOnDevice
from lit_stallwatch._fixes.syncs.non_blocking import NonBlocking
from lit_stallwatch._model.journal import CallSite


def cause(line, op):
    return Sync(CallSite("train.py", 1, line), op)


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize(
    ("line", "op", "advice"),
    [
        ("norm = torch.linalg.norm(g).item()", "aten::item", KeepOnDevice.advice),
        ("x = (F.one_hot(y, 10) * p).sum().item()", "aten::item", KeepOnDevice.advice),
        ("x = synchronized_loss.item()", "aten::item", KeepOnDevice.advice),
        ("if torch.linalg.norm(g) > 1:", "aten::is_nonzero", operations.BRANCH),
        ("if loss.item() > 10:", "aten::item", operations.BRANCH),
        ("if loss.isnan():", "aten::is_nonzero", operations.NOT_FINITE),
        ("for i in range(n.item()):", "aten::item", operations.SIZE),
        ("log.info('%f', loss.item())", "aten::item", operations.PRINT),
        ("score = f1(y.cpu().numpy())", "aten::to", operations.DOWNLOAD),
        ("x = x.to(device)", "aten::to", NonBlocking.advice),
        ("w = torch.tensor(weights, device=d)", "aten::to", MakeOnDevice.advice),
    ],
)
def test_the_advice(line, op, advice, traced):
    assert advise(cause(line, op if traced else None)) is advice

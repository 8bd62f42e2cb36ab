"""The filter that hears of syncs, with torch's warning raised by hand."""

import pickle
import warnings

import pytest
import torch

from lit_stallwatch._record.call_sites import CallSites
from lit_stallwatch._record.probes.syncs import cuda_warnings
from lit_stallwatch._torch.versions import filters_in_force


@pytest.fixture
def heard(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    return []


@pytest.mark.parametrize("change", [warnings.resetwarnings, lambda: warnings.simplefilter("error"), lambda: None])
def test_every_repeat_is_heard_and_none_is_shown_whatever_the_filters(heard, change):
    def listener(frame, op):
        heard.append(frame.f_code.co_name)

    def step():
        warnings.warn(cuda_warnings.SYNC_WARNING, stacklevel=1)

    before = warnings.filters
    cuda_warnings.listen(listener)
    with warnings.catch_warnings(record=True) as shown:
        change()
        step()
        step()
    warnings.filterwarnings("error", "the user's own")
    step()
    cuda_warnings.unlisten(listener)

    assert (heard, shown) == (["step"] * 3, [])
    assert warnings.filters is before
    with pytest.raises(UserWarning):
        warnings.warn("the user's own", stacklevel=1)


def test_the_filters_can_be_copied_as_scikit_learn_copies_them(heard):
    cuda_warnings.listen(heard.append)
    try:
        filters = getattr(*filters_in_force())
        assert pickle.loads(pickle.dumps(filters))[0][1].pattern == cuda_warnings.SYNC_WARNING
    finally:
        cuda_warnings.unlisten(heard.append)


def test_a_warning_from_inside_torch_ops_reaches_python(heard, monkeypatch, capfd):
    monkeypatch.setattr(
        cuda_warnings, "SYNC_WARNING", "std(): degrees of freedom"
    )  # a warning of C++ code that needs no GPU

    def listener(frame, op):
        heard.append(sites.locations[sites.find(frame)].text)

    sites = CallSites()
    cuda_warnings.listen(listener)
    try:
        torch.ops.aten.std(torch.ones(1))
        torch.ops.aten.std.correction(torch.ones(1))
    finally:
        cuda_warnings.unlisten(listener)

    assert heard == ["torch.ops.aten.std(torch.ones(1))", "torch.ops.aten.std.correction(torch.ones(1))"]
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("error")
def test_torch_ops_otherwise_behave_as_they_did(heard, capfd):
    def how_it_warns():
        try:
            assert torch.ops.aten.std(self=torch.ones(1)).isnan()
        except UserWarning:  # as newer torch does by itself
            return "in Python"
        return "on stderr" if "degrees of freedom" in capfd.readouterr().err else None

    without_us = how_it_warns()
    cuda_warnings.listen(heard.append)
    try:
        assert without_us and how_it_warns() == without_us
        with pytest.raises(RuntimeError, match="must match"):
            torch.ops.aten.add(torch.ones(2), torch.ones(3))
        compiled = torch.compile(lambda x: torch.ops.aten.add(x, 1), backend="aot_eager", fullgraph=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert compiled(torch.ones(1)) == 2
    finally:
        cuda_warnings.unlisten(heard.append)

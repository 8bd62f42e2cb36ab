"""The filter that hears of syncs, with torch's warning raised by hand."""

import pickle
import warnings

import pytest
import torch

from lit_stallwatch._capture import syncs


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
        warnings.warn(syncs.SYNC_WARNING, stacklevel=1)

    before = warnings.filters
    syncs.listen(listener)
    with warnings.catch_warnings(record=True) as shown:
        change()
        step()
        step()
    warnings.filterwarnings("error", "the user's own")
    step()
    syncs.unlisten(listener)

    assert (heard, shown) == (["step"] * 3, [])
    assert warnings.filters is before
    with pytest.raises(UserWarning):
        warnings.warn("the user's own", stacklevel=1)


def test_the_filters_can_be_copied_as_scikit_learn_copies_them(heard):
    syncs.listen(heard.append)
    try:
        assert pickle.loads(pickle.dumps(warnings.filters))[0][1].pattern == warnings.filters[0][1].pattern
    finally:
        syncs.unlisten(heard.append)

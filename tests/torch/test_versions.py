import sys
from types import SimpleNamespace

import pytest
import torch
from jobs import python

from lit_stallwatch._torch import versions


def test_it_imports_no_library():
    code = "import sys, lit_stallwatch._torch.versions; print({'torch', 'numpy', 'lightning'} & set(sys.modules))"

    assert python("-c", code).stdout.strip() == "set()"


@pytest.mark.parametrize("is_on", [True, False])
def test_tf32_is_read_from_whichever_switch_torch_has(is_on):
    old, new = SimpleNamespace(allow_tf32=is_on), SimpleNamespace(fp32_precision="tf32" if is_on else "ieee")

    found = [*map(versions.uses_tf32, (old, new))]
    found += [versions.uses_tf32(each, "conv") for each in (old, SimpleNamespace(conv=new))]

    assert found == [is_on] * 4


@pytest.mark.parametrize(("cuda", "can_crash"), [(None, False), ("12.4", True), ("12.6", False), ("13.0", False)])
def test_cupti_stays_attached_only_with_an_old_cuda(cuda, can_crash, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)

    assert versions.detaching_cupti_can_crash() == can_crash


def test_the_older_of_lightnings_two_packages_counts(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", SimpleNamespace(__version__="2.10.0"))
    monkeypatch.setitem(sys.modules, "pytorch_lightning", SimpleNamespace(__version__="2.9.0"))

    assert versions.library_versions()["lightning"] == "2.9.0"

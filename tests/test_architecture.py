import re
from importlib.metadata import requires

import pytest
from jobs import ROOT
from packaging.requirements import Requirement

import lit_stallwatch
from lit_stallwatch._integrations import pytest_plugin

SOURCE = ROOT / "src" / "lit_stallwatch"
ANYONE = {"_model", "_errors", "_words", "_config"}
MAY_IMPORT = {
    "_model": set(),
    "_traces": set(),
    "_store": set(),
    "_replay": set(),
    "_capture": set(),
    "_source": set(),
    "_rules": {"_replay", "_source"},
    "_report": {"_store"},
    "_analysis": {"_traces", "_replay", "_rules", "_store"},
    "_live": {"_capture", "_store", "_report"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    code = "\n".join(path.read_text() for path in (SOURCE / package).glob("*.py"))

    assert set(re.findall(r"from lit_stallwatch\.(\w+)", code)) <= MAY_IMPORT[package] | ANYONE | {package}
    assert package in ("_capture", "_live") or not re.search(r"^\s*(import|from) (torch|lightning)", code, re.M)


def test_the_public_names():
    assert lit_stallwatch.__all__ == ["Report", "StallWatch", "Watcher", "allow_syncs", "analyze", "find_syncs"]
    assert all(getattr(lit_stallwatch, name).__doc__ for name in lit_stallwatch.__all__)
    assert [path.name for path in SOURCE.iterdir() if not path.name.startswith("_")] == ["py.typed"]


@pytest.mark.parametrize("pinned", ["2.16.2", "2.19.0", "2.20.0"])
def test_it_installs_beside_the_tensorboard_that_tensorflow_pins(pinned):
    (wanted,) = [each for each in map(Requirement, requires("lit-stallwatch")) if each.name == "tensorboard"]

    assert pinned in wanted.specifier


def test_the_pytest_plugin_has_only_hooks_that_pluggy_1_0_knows():
    marked = [hook.pytest_impl for hook in vars(pytest_plugin).values() if hasattr(hook, "pytest_impl")]

    assert marked and not any(options.get("wrapper") for options in marked)

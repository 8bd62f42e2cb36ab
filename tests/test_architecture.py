import ast
import re
from importlib.metadata import requires
from itertools import takewhile

import grimp
import pytest
from jobs import ROOT
from packaging.requirements import Requirement

import lit_stallwatch
from lit_stallwatch._adapters import pytest_plugin

SOURCE = ROOT / "src" / "lit_stallwatch"
ANYONE = {"_model", "_errors", "_words", "_config", "_statistics"}
MAY_IMPORT = {
    "_model": set(),
    "_traces": set(),
    "_store": set(),
    "_replay": set(),
    "_source": set(),
    "_advice": {"_replay", "_source"},
    "_evidence": {"_advice", "_replay", "_store", "_traces"},
    "_findings": {"_advice", "_evidence", "_replay"},
    "_analysis": {"_evidence", "_findings", "_replay", "_store", "_traces"},
    "_report": {"_advice", "_store", "_findings"},
    "_worker": {"_analysis", "_report", "_store"},
    "_record": {"_findings", "_store", "_report", "_worker"},
    "_adapters": {"_advice", "_analysis", "_record", "_report", "_run", "_store"},
    "_run": {"_adapters", "_console", "_record", "_store", "_tune"},
    "_tune": {"_adapters", "_advice", "_findings", "_record", "_report", "_run", "_source", "_store"},
}


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("lit_stallwatch", include_external_packages=True, cache_dir=None)


def modules_of(imports, part):
    return {name for name in imports.modules if name.split(".")[:2] == ["lit_stallwatch", part]}


@pytest.mark.parametrize("part", MAY_IMPORT)
@pytest.mark.xfail(reason="the packages are being put in order")
def test_imports_go_one_way(imports, part):
    imported = {each for name in modules_of(imports, part) for each in imports.find_modules_directly_imported_by(name)}
    parts = {name.split(".")[1] for name in imported if name.startswith("lit_stallwatch.")}

    assert modules_of(imports, part)
    assert parts <= MAY_IMPORT[part] | ANYONE | {part}


@pytest.mark.parametrize("start", ["_api", "_worker"])
def test_the_analysis_reaches_neither_torch_nor_lightning(imports, start):
    assert not {"torch", "lightning"} & imports.find_upstream_modules(f"lit_stallwatch.{start}")


def test_each_threshold_has_a_comment_on_where_its_value_comes_from():
    bare = []
    for path in SOURCE.rglob("*.py"):
        lines = path.read_text().splitlines()
        for node in ast.parse("\n".join(lines)).body:
            if isinstance(node, ast.Assign) and re.fullmatch(r"[\d\s.,e()<*/+-]*\d\)*", ast.unparse(node.value)):
                block = takewhile(bool, reversed(lines[: node.lineno]))  # one comment may cover the lines below it
                bare += [] if any("#" in line for line in block) else [f"{path.name}:{node.lineno}"]

    assert bare == []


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

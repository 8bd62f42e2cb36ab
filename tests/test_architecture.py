import re
import subprocess
import sys
from importlib.metadata import requires

import grimp
import pytest
from jobs import DATA, ROOT
from packaging.requirements import Requirement

import lit_stallwatch
from lit_stallwatch._adapters import pytest_plugin

SOURCE = ROOT / "src" / "lit_stallwatch"
# Each imports only from those before it.
ORDER = [
    *("_version", "_errors", "_words", "_installed", "_garbage", "_console", "_config", "_old_pickles"),
    *("_model", "_statistics"),
    *("_store", "_traces", "_replay", "_source", "_evidence", "_torch", "_fixes", "_findings", "_analysis", "_report"),
    *("_api", "_worker", "_record", "_adapters", "_script", "_judge", "_tune", "_demo", "_commands", "_cli"),
    "__main__",
]
A_RUN = str(DATA / "runs" / "bert")


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("lit_stallwatch", include_external_packages=True, cache_dir=None)


def part_of(module):
    return module.removeprefix("lit_stallwatch.").partition(".")[0]


def test_imports_go_one_way(imports):
    ours = [name for name in imports.modules if name.startswith("lit_stallwatch.")]
    rank = {part: place for place, part in enumerate([*ORDER, "lit_stallwatch"])}

    backwards = [
        (name, imported)
        for name in ours
        for imported in imports.find_modules_directly_imported_by(name)
        if imported.startswith("lit_stallwatch") and rank[part_of(imported)] > rank[part_of(name)]
    ]

    assert (set(map(part_of, ours)), backwards) == (set(ORDER), [])


def test_the_manual_lists_the_packages_in_that_order():
    listed = re.findall(r"^\| `(_\w+)` \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)

    assert listed == [part for part in ORDER if (SOURCE / part).is_dir()]


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        (
            f"import lit_stallwatch._worker as w, lit_stallwatch as sw; sw.analyze({A_RUN!r})",
            "torch",
        ),
        ("from lit_stallwatch import StallWatch, Watcher; StallWatch()", "libcst"),
        (f"import lit_stallwatch as sw; sw.analyze({A_RUN!r} + '/raw')", "libcst"),
    ],
    ids=["the analysis", "a training process", "the analysis of a trace"],
)
def test_what_is_slow_to_import_is_left_out(code, unwanted):
    check = f"{code}; import sys; print({unwanted!r} in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


def test_the_public_names():
    assert lit_stallwatch.__all__ == [
        "Report",
        "StallWatch",
        "Watcher",
        "allow_syncs",
        "analyze",
        "find_syncs",
        "graphed",
        "in_bfloat16",
        "in_channels_last",
    ]
    assert all(getattr(lit_stallwatch, name).__doc__ for name in lit_stallwatch.__all__)
    assert [path.name for path in SOURCE.iterdir() if not path.name.startswith("_")] == ["py.typed"]


@pytest.mark.parametrize("pinned", ["2.16.2", "2.19.0", "2.20.0"])
def test_it_installs_beside_the_tensorboard_that_tensorflow_pins(pinned):
    (wanted,) = [each for each in map(Requirement, requires("lit-stallwatch")) if each.name == "tensorboard"]

    assert pinned in wanted.specifier


def test_the_pytest_plugin_has_only_hooks_that_pluggy_1_0_knows():
    marked = [hook.pytest_impl for hook in vars(pytest_plugin).values() if hasattr(hook, "pytest_impl")]

    assert marked and not any(options.get("wrapper") for options in marked)

"""The `no_syncs` marker and fixture. Nothing heavy is imported until a test uses one."""

from __future__ import annotations  # pytest 6 lacks some of the types

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import pytest

_SETTING = "stallwatch_allow"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(_SETTING, "Intended syncs, one to a line: FILE or FILE::FUNCTION, with * for any.", type="linelist")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_syncs: fail if the test makes the host wait for the GPU, or would on one")


@pytest.fixture
def no_syncs(pytestconfig: pytest.Config) -> Callable[..., AbstractContextManager[None]]:
    """`with no_syncs(on_device=[model, batch]):` fails the test if its block syncs."""
    return partial(_fail_on_syncs, pytestconfig)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    # This is not a hook wrapper: the style that works before pluggy 1.1 warns in later versions if it fails a test.
    if item.get_closest_marker("no_syncs"):
        run = item.runtest

        def runtest() -> None:
            with _fail_on_syncs(item.config):
                run()

        item.runtest = runtest  # type: ignore[method-assign]


@contextmanager
def _fail_on_syncs(config: pytest.Config, on_device: Any = None) -> Iterator[None]:
    from lit_stallwatch._adapters.find_syncs import find_syncs
    from lit_stallwatch._report.finding_text import site_lines

    with find_syncs(on_device) as found:
        yield
    sites = [site for site in found.sites if not any(_matches(rule, site) for rule in config.getini(_SETTING))]
    if sites:
        lines = [line for site in sites for line in site_lines(site)]
        advice = f"If one is intended, put it inside `with allow_syncs():`, or list it under {_SETTING}."
        pytest.fail("\n".join([f"The host waits for the GPU at {len(sites)} line(s):", *lines, advice]), pytrace=False)


def _matches(rule: str, site: Any) -> bool:
    file, _, function = rule.strip().partition("::")
    path = Path(site.file).as_posix()
    return (fnmatch(path, file) or fnmatch(path, f"*/{file}")) and fnmatch(site.function or "", function or "*")

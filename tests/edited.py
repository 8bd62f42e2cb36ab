"""Runs a script, pastes the edits that it is offered, and runs it again."""

import linecache
import runpy
import textwrap
from itertools import count
from pathlib import Path

import torch

from lit_stallwatch import allow_syncs, find_syncs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRELUDE = """\
import json, math
import numpy as np
import torch
"""
_names = count()


def run(source, **given):
    """The script's variables, and its syncs. Those that it is still meant to have are inside `allow_syncs`."""
    path = Path(f"job_{next(_names)}.py").absolute()
    path.write_text(source, encoding="utf-8")
    linecache.checkcache()
    torch.manual_seed(0)
    on_device = [value for name, value in given.items() if isinstance(value, torch.Tensor) and name != "batch"]
    with find_syncs(on_device) as found:
        variables = runpy.run_path(str(path), {"device": DEVICE, "allow_syncs": allow_syncs, **given})
    return variables, found.sites


def script(code):
    return PRELUDE + textwrap.dedent(code)


def pasted(source, site):
    """As a user would: `text` starts at the site's line, and `replacement` goes in its place."""
    site = site if isinstance(site, dict) else {key: getattr(site, key) for key in ("line", "text", "replacement")}
    lines = source.splitlines(keepends=True)
    before, rest = "".join(lines[: site["line"] - 1]), "".join(lines[site["line"] - 1 :])
    assert rest.lstrip().startswith(site["text"])
    return before + rest.replace(site["text"], site["replacement"], 1)


def line_of(source, marker="# sync"):
    return next(number for number, line in enumerate(source.splitlines(), 1) if marker in line)


def site_at(sites, source):
    return next(site for site in sites if site.line == line_of(source))


def same(one, other):
    """To the last bit, in type too, with NaN equal to itself."""
    if isinstance(one, torch.Tensor):
        torch.testing.assert_close(other, one, rtol=0, atol=0, equal_nan=True)
        return one.requires_grad == other.requires_grad
    return repr(one) == repr(other)

"""Lets a trial run edited source under the files' own names. Nothing on the disk is changed.

It also ends the trial where the training loop ends, so that the code which follows never runs.
"""

import ast
import io
import json
import linecache
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from lit_stallwatch._run import ending
from lit_stallwatch._run.request import Request, python_flags

FILE = "overlay.json"  # in the scratch folder: {"sources": {real path: text}, "loop": [real path, line] or null}
_THIS = f"__import__('sys').modules[{__name__!r}]"
_overlay: dict[str, Any] = {}


def install(request: Request) -> None:
    _overlay.update(json.loads(Path(request.scratch, FILE).read_bytes()), request=request)
    if _is_edited(sys.argv[0]):  # Python reads a main script by itself, so it is started again to run ours
        os.execv(sys.executable, [sys.executable, *python_flags(), "-c", f"{_THIS}.run_main()", *sys.argv])
    get_code, run_path = SourceFileLoader.get_code, runpy.run_path

    def get_edited_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        return _compiled(loader.path) if _is_edited(loader.path) else get_code(loader, name)

    def run_edited_path(path: Any, *args: Any, **kwargs: Any) -> Any:
        """This is how a spawned process imports the main script."""
        if not _is_edited(path):
            return run_path(path, *args, **kwargs)
        code, name = _compiled(os.fspath(path)), kwargs.get("run_name") or "<run_path>"
        return runpy._run_module_code(code, None, name, script_name=os.fspath(path))  # type: ignore[attr-defined]

    SourceFileLoader.get_code = get_edited_code  # type: ignore[method-assign,assignment]
    runpy.run_path = run_edited_path  # type: ignore[assignment]


def run_main() -> None:
    del sys.argv[0]
    file, namespace = str(Path(sys.argv[0]).absolute()), vars(sys.modules["__main__"])
    sys.path[0] = str(Path(file).resolve().parent)
    namespace.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(_compiled(file), namespace)


class UntilTrainingEnds:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        request = _overlay["request"]
        if kind in (None, SystemExit) and request.is_marked(ending.STEPPED):
            from lit_stallwatch._record.session import stop_all

            stop_all(whole=False)
            ending.cut_short(request, int(os.environ.get("RANK") or 0))


def _is_edited(path: Any) -> bool:
    return os.path.realpath(path) in _overlay["sources"]


def _compiled(file: str) -> CodeType:
    real = os.path.realpath(file)
    text = _overlay["sources"][real]
    linecache.cache[file] = (len(text), None, io.StringIO(text).readlines(), file)  # no time, so it is never read again
    tree = ast.parse(text, file)
    if _overlay["loop"] and _overlay["loop"][0] == real:
        _end_after(tree, _overlay["loop"][1])
    return compile(tree, file, "exec", dont_inherit=True)


def _end_after(tree: ast.Module, line: int) -> None:
    """Wraps the outermost loop around the line, or else its statement. No line's number changes."""
    around = [
        (body, node)
        for parent in ast.walk(tree)
        for _, body in ast.iter_fields(parent)
        if isinstance(body, list)
        for node in body
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    body, node = next((each for each in around if isinstance(each[1], ast.For | ast.While)), around[-1])
    block = ast.parse(f"with {_THIS}.UntilTrainingEnds(): pass").body[0]
    for each in ast.walk(block):
        ast.copy_location(each, node)
    body[body.index(node)], block.body = block, [node]  # type: ignore[attr-defined]

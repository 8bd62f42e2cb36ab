"""Stops a cut run before it starts another program that would write, where no overlay keeps that program's writes."""

import os
import re
import shlex
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from itertools import dropwhile
from typing import Any, NoReturn

from lit_stallwatch._run.contain import stand_ins
from lit_stallwatch._run.contain.view import View

# Each is matched against the start of a command, whose words are joined by spaces.
_WRITES = re.compile(
    r"(cp|mv|rm|rmdir|mkdir|touch|ln|tee|dd|install|truncate|chmod|rsync|scp|tar|zip|unzip|gzip|gunzip|wget) "
    r"|sed .*-i|find .*-(delete|exec)|curl .*-\w*[oO] "
    r"|git (add|commit|checkout|clone|pull|stash|tag|reset) "
)
_ONLY_READS = re.compile(
    r"(stty|tput|clear|nvidia-smi|rocm-smi|nvcc --version|uname|hostname|whoami|id|date|nproc|lscpu|free|df|du|ps|which"
    r"|ulimit|pwd|cd|ls|cat|head|tail|wc|grep|cut|tr|sort|uniq|awk|sed|find|echo|printf|printenv|true|false|sleep|ffprobe"
    r"|squeue|sinfo|scontrol show|git (rev-parse|rev-list|describe|log|show|diff|status|branch|ls-files)) "
    r"|ffmpeg .* (-|pipe:1?) $"
)
_LEADS_UP_TO_A_PROGRAM = re.compile(r"\w+=.*|env|exec|nice|nohup|sudo|time|xargs", re.DOTALL)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_ONLY_PASS_IT_ON = ("os", "subprocess", "threading", "concurrent.futures.thread")


class Programs:
    def __init__(self, view: View, refuse: Callable[[str], NoReturn]) -> None:
        self._view, self._refuse = view, refuse

    def start(self) -> None:
        stand_ins.replace("os:system", self._system)
        stand_ins.replace("subprocess:Popen.__init__", self._popen)

    def _system(self, system: Callable[..., int], command: Any) -> int:
        self._check(["sh", "-c", os.fsdecode(command)])
        return system(command)

    def _popen(self, start: Callable[..., None], process: Any, args: Any, *more: Any, **options: Any) -> None:
        args = args if isinstance(args, str | bytes | os.PathLike) else list(args)
        words = list(map(os.fsdecode, args if isinstance(args, list) else [args]))
        self._check(["sh", "-c", *words] if options.get("shell") else words)
        if options.get("cwd"):
            options["cwd"] = self._view.to_read(os.fsdecode(options["cwd"]))
        start(process, args, *more, **options)

    def _check(self, words: list[str]) -> None:
        """A program that may or may not write is left to the kernel, if that refuses writes."""
        if self._view.find(".").is_direct or _is_a_librarys():
            return
        for command in _simple_commands(words):
            text = " ".join([os.path.basename(command[0]), *command[1:], ""])
            is_harmless = self._view.aside.kernel_refuses or _ONLY_READS.match(text) or _is_our_python(command[0])
            if command[0] == ">" or _WRITES.match(text) or not is_harmless:
                self._refuse(
                    f"it runs `{words[2] if words[1:2] == ['-c'] else shlex.join(words)}`, and this machine allows no "
                    "overlay that would keep another program's writes aside. Do that in Python, or beforehand."
                )


def _simple_commands(words: list[str]) -> Iterator[list[str]]:
    """Those of a shell's line one by one. Output that is sent to a file is given as the command `>`."""
    words = list(dropwhile(_LEADS_UP_TO_A_PROGRAM.fullmatch, words))
    if not (words[2:] and os.path.basename(words[0]) in ("sh", "bash", "zsh") and words[1] == "-c"):
        yield from filter(None, [words])
        return
    lexer = shlex.shlex(words[2].replace("`", ";").replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    command: list[str] = []
    for token in lexer:
        if ">" in token and not token.strip("<>&|"):
            if not re.fullmatch(r"/dev/\w+|\d|-", target := next(lexer, "")):
                yield [">", target]
        elif token.strip(";&|()"):
            command.append(token)
        else:
            yield from _simple_commands(command)
            command = []
    yield from _simple_commands(command)


def _is_our_python(program: str) -> bool:
    """It gets the same guards. So do the commands that are installed beside it, such as torchrun."""
    path = shutil.which(program) or ""
    if not path or os.path.dirname(path) != os.path.dirname(sys.executable):
        return False
    with open(path, "rb") as file:
        return os.path.basename(path).startswith("python") or b"python" in file.readline(1024)


def _is_a_librarys() -> bool:
    """Libraries start compilers and the like, which write to their caches and to temporary files."""
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if not (module.startswith(__package__) or module in _ONLY_PASS_IT_ON):
            is_installed = _INSTALLED.search(frame.f_code.co_filename) and module != "__main__"
            return bool(is_installed) or module.partition(".")[0] in (*sys.stdlib_module_names, "lit_stallwatch")
    return False

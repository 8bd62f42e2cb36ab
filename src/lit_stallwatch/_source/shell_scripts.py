"""Changes a flag's value in the shell script that starts the job."""

import re
from pathlib import Path

from lit_stallwatch._model.edit import Edit, Position

SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_COMMAND = re.compile(r"(?:\\\n|.)+")  # its lines, as far as they are continued
_WORD = r"""(?:"[^"\n]*"|'[^'\n]*'|\$\([^()\n]*\)|[^\s"'\\;&|<>()`])+"""
_SPACE = r"(?:[ \t]|\\\n)+"


def set_flag(text: str, script: str, start: str, value: object) -> Edit | None:
    """Replaces the word after `start`, such as `--workers ` or `workers=`, even if that is one fixed variable.

    It is the one in the first command that names the `script` and has it, or else the only one in the file.
    """
    pattern = re.compile(rf"(?<!\S){re.escape(start.strip())}{_SPACE if start.endswith(' ') else ''}(?!--)({_WORD})")
    commands = [each for each in _COMMAND.finditer(text) if not re.match(r"\s*(#|echo\b)", each[0])]
    found = {each: list(pattern.finditer(text, *each.span())) for each in commands}
    own = [its[-1] for each, its in found.items() if its and Path(script).name in each[0]]
    everywhere = [match for its in found.values() for match in its]
    if not (match := next(iter(own or (everywhere if len(everywhere) == 1 else [])), None)):
        return None
    if any(_takes_several_values(text, name) for name in re.findall(r"\$\{?(\w+)", match[1])):
        return None
    return Edit(_position(text, match.start(1)), _position(text, match.end(1)), str(value))


def _takes_several_values(text: str, variable: str) -> bool:
    """As in a sweep, whose later runs no trial has seen. A number is an argument of a function, or of the script."""
    in_a_loop = re.search(rf"^[^#\n]*\b(for[ (]+|read\b.* ){variable}\b", text, re.MULTILINE)
    assignments = re.findall(rf"^[^#\n]*\b{variable}=(.*)", text, re.MULTILINE)
    is_worked_out = any(re.match(r"\(|.*(\[|\$\{?\d)", each) for each in assignments)
    return bool(in_a_loop) or variable.isdigit() or len(assignments) > 1 or is_worked_out


def _position(text: str, offset: int) -> Position:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset) - 1

"""`stallwatch verify`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from lit_stallwatch._commands.script import script_of
from lit_stallwatch._commands.trials import (
    add_shared_arguments,
    is_the_task_that_runs,
    show_json,
    stopping_as_at_ctrl_c,
)
from lit_stallwatch._console import show, tell
from lit_stallwatch._errors import StallWatchError
from lit_stallwatch._model.verification import Verification
from lit_stallwatch._report.verification import verification_text
from lit_stallwatch._words import plain


def add_arguments(parser: ArgumentParser) -> None:
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--against", default="HEAD", metavar="REF", help="the commit to compare with (default: HEAD)")
    forms.add_argument("--patch", type=Path, metavar="FILE", help="compare your files without and with this patch")
    parser.add_argument("--exact", action="store_true", help="allow no change of any result, not even rounding")
    add_shared_arguments(parser)


def main(arguments: Namespace) -> int:
    try:
        script = script_of(arguments)
        if not is_the_task_that_runs(arguments):
            return 0
        from lit_stallwatch._judge.verify import verify  # only now, as Windows lacks modules that it needs

        with stopping_as_at_ctrl_c():
            change = arguments.patch or arguments.against
            found = verify(script, change, arguments.minutes * 60, tell, exact=arguments.exact)
    except (StallWatchError, OSError) as error:
        found = Verification(why=plain(str(error)))
    if arguments.json:
        show_json(found)
    elif found.before and found.after:
        show(verification_text(found, found.before, found.after))
    if not found.before or (arguments.json and found.exit_status == 2):
        tell(found.why)
    return found.exit_status

"""`stallwatch tune`."""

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
from lit_stallwatch._report.tuning import tuning_text
from lit_stallwatch._tune.patch import check_destination


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--exact", action="store_true", help="try only fixes that change no result, not even rounding")
    parser.add_argument(
        "--patch",
        type=Path,
        default=Path("stallwatch.patch"),
        metavar="FILE",
        help="where the patch goes; only an earlier patch is replaced (default: stallwatch.patch)",
    )
    add_shared_arguments(parser)


def main(arguments: Namespace) -> int:
    script = script_of(arguments)
    check_destination(arguments.patch)
    if not is_the_task_that_runs(arguments):
        return 0
    # Imported only now, as Windows lacks modules that they need.
    from lit_stallwatch._judge.runner import Runner
    from lit_stallwatch._judge.trials import Trials
    from lit_stallwatch._tune.outcome import conclude
    from lit_stallwatch._tune.search import search

    tell("the script will be started several times, and stopped early. It changes no file, and publishes nothing.")
    with stopping_as_at_ctrl_c():
        found = search(Runner(Trials(script), arguments.minutes * 60), tell, exact=arguments.exact)
        tuning = conclude(found, arguments.patch)
    if arguments.json:
        show_json(tuning)
    else:
        show(tuning_text(tuning))
    return 0

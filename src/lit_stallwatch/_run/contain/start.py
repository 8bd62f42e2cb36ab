"""Sets the guards up in one of a cut run's processes, before the script's first line."""

from functools import partial

from lit_stallwatch._run import ending
from lit_stallwatch._run.contain import remote_files, trackers
from lit_stallwatch._run.contain.aside import Aside
from lit_stallwatch._run.contain.native_files import NativeFiles
from lit_stallwatch._run.contain.network import Network
from lit_stallwatch._run.contain.programs import Programs
from lit_stallwatch._run.contain.python_files import PythonFiles
from lit_stallwatch._run.contain.view import View
from lit_stallwatch._run.request import Request


def contain(request: Request, aside: Aside) -> None:
    refuse = partial(ending.refuse, request)
    view = View(aside, refuse)
    PythonFiles(view).start()
    NativeFiles(view, refuse).start()
    Programs(request, view, refuse).start()
    Network(partial(request.mark, ending.HELD_BACK)).start()
    remote_files.start(aside.remote)
    trackers.switch_off(request.scratch, refuse)

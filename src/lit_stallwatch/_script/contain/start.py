"""Sets the guards up in one of a cut run's processes, before the script's first line."""

from functools import partial

from lit_stallwatch._script import ending
from lit_stallwatch._script.contain import remote_files, trackers
from lit_stallwatch._script.contain.aside import Aside
from lit_stallwatch._script.contain.native_files import NativeFiles
from lit_stallwatch._script.contain.network import Network
from lit_stallwatch._script.contain.programs import Programs
from lit_stallwatch._script.contain.python_files import PythonFiles
from lit_stallwatch._script.contain.view import View
from lit_stallwatch._script.request import Request


def contain(request: Request, aside: Aside) -> None:
    refuse = partial(ending.refuse, request)
    view = View(aside, refuse)
    PythonFiles(view).start()
    NativeFiles(view).start()
    Programs(request, view).start()
    Network(partial(request.mark, ending.HELD_BACK)).start()
    remote_files.start(aside.remote)
    trackers.switch_off(request.scratch, refuse)

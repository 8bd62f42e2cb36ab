"""Sets the guards up in one of a cut run's processes, before the script's first line."""

from dataclasses import replace
from functools import partial

from lit_stallwatch._script import ending
from lit_stallwatch._script.contain import build_locks, kernel, remote_files, trackers
from lit_stallwatch._script.contain.aside import Aside
from lit_stallwatch._script.contain.native_files import NativeFiles
from lit_stallwatch._script.contain.network import Network
from lit_stallwatch._script.contain.programs import Programs
from lit_stallwatch._script.contain.python_files import PythonFiles
from lit_stallwatch._script.contain.view import View
from lit_stallwatch._script.request import Request


class Guards:
    def __init__(self, request: Request, aside: Aside) -> None:
        refuse = partial(ending.refuse, request)
        self.request, self._view = request, View(aside, refuse)
        PythonFiles(self._view).start()
        NativeFiles(self._view).start()
        Programs(request, self._view).start()
        Network(partial(request.mark, ending.HELD_BACK)).start()
        build_locks.sign_locks(request)
        remote_files.start(self._view)
        trackers.switch_off(request, refuse)

    def hand_over(self, request: Request) -> None:
        """To a run that has just been forked. It enters the kernel's containment, and the guards then serve it."""
        assert request.aside
        self._view.use(replace(self._view.aside, shared=[request.aside.folder]))  # where the overlay is set up
        kernel.enter(request.aside)
        self._view.use(request.aside)
        vars(self.request).update(vars(request))  # each guard holds this one
        trackers.set_variables(request)

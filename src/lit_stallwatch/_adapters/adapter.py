"""What every way of watching a job has: the options, a session, a report, and copies that have measured nothing."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import Unpack

from lit_stallwatch._config import OptionArguments, Options
from lit_stallwatch._old_pickles import upgraded
from lit_stallwatch._record.session import Session
from lit_stallwatch._report.report import Report

_Init = TypeVar("_Init", bound=Callable[..., None])


def takes_options(init: _Init) -> _Init:
    """Spells `**options` out in a constructor's signature, for `help()` and for tools that build it from a config."""
    this, *own, _ = (signature := inspect.signature(init)).parameters.values()
    shared = inspect.signature(Options).parameters.values()
    init.__signature__ = signature.replace(parameters=[this, *shared, *own])  # type: ignore[attr-defined]
    init.__annotations__ |= Options.__annotations__
    return init


class Adapter:
    _NOT_COPIED: tuple[str, ...] = ()  # how the names of attributes that belong to a run begin

    @takes_options
    def __init__(self, **options: Unpack[OptionArguments]) -> None:
        self._options = Options(**options)
        self._reset()

    def report(self) -> Report:
        """What has been found so far. It waits for the analysis."""
        return self._session.report()

    def __getstate__(self) -> dict[str, Any]:
        """It holds no class of ours, so that a pickle names nothing but the public path of the callback's own."""
        live = ("_session", "_driver", *self._NOT_COPIED)
        state = {name: value for name, value in vars(self).items() if not name.startswith(live)}
        options = {name: getattr(self._options, name) for name in Options.__annotations__}
        return state | {"_options": options | {"dirpath": options["dirpath"] and os.fspath(options["dirpath"])}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded(state)
        vars(self).update(state, _options=Options(**state["_options"]))
        self._reset()

    def _reset(self) -> None:
        """Gets ready for a new run."""
        self._session = Session(self._options)
        self._driver = self._session.driver

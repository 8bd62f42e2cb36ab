"""What every way of watching a job has: the options, a session, a report, and copies that have measured nothing."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import Unpack

from lit_stallwatch._config import OptionArguments, Options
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
        live = ("_session", "_driver", *self._NOT_COPIED)
        return {name: value for name, value in vars(self).items() if not name.startswith(live)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not hasattr(self._options, "all_loggers"):  # the first release kept it on the callback
            object.__setattr__(self._options, "all_loggers", vars(self).pop("_all_loggers", False))
        self._reset()

    def _reset(self) -> None:
        """Gets ready for a new run."""
        self._session = Session(self._options)
        self._driver = self._session.driver

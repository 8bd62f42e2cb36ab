"""Changes a library once the script has imported it."""

from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook

from lit_stallwatch._console import tell


def when_imported(name: str, change: Callable[[ModuleType], None]) -> None:
    """A library that has changed beneath us must not fail the script's import."""

    def attempt(module: ModuleType) -> None:
        try:
            change(module)
        except Exception as error:
            cannot_watch(name, error)

    register_post_import_hook(attempt, name)


def cannot_watch(what: str, error: Exception) -> None:
    tell(f"{what} can't be watched ({type(error).__name__}: {error}).")

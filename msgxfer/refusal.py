"""How the codec says that a value can't be sent, or can't be rebuilt."""

import importlib
from collections.abc import Callable
from types import ModuleType

from msgxfer.errors import ProtocolError, SerializationError
from msgxfer.system.versions import why_too_old

_SHOWN_STEPS = 12


class Unsupported(Exception):
    """Why one value has no encoding of its own. Pickle may still carry it."""


class Refusal(Exception):
    """Why a message can't be sent. It gathers the path to the culprit as it unwinds."""

    def __init__(self, reason: str, is_from_users_code: bool = False) -> None:
        super().__init__(reason)
        self.is_from_users_code = is_from_users_code
        self.reason = reason
        self._steps: list[str] = []

    def inside(self, step: str) -> None:
        self._steps.append(step)

    def as_error(self) -> SerializationError:
        steps = self._steps[::-1]
        if len(steps) > 2 * _SHOWN_STEPS:
            steps[_SHOWN_STEPS:-_SHOWN_STEPS] = ["..."]
        error = SerializationError(f"can't send message{''.join(steps)}: {self.reason}")
        error._is_from_users_code = self.is_from_users_code
        return error


def type_name(cls: type) -> str:
    prefix = "" if cls.__module__ in ("builtins", "__main__") else cls.__module__ + "."
    return prefix + cls.__qualname__


def cannot_rebuild(reason: str, is_from_users_code: bool = False) -> SerializationError:
    error = SerializationError(f"can't rebuild the message here: {reason}")
    error._is_from_users_code = is_from_users_code
    return error


def raise_if_interrupted(error: Exception, again: Callable[[], object]) -> None:
    """If the codec has only reworded what a signal handler raised, raise that instead.

    The codec's own work gives the same result each time, so what doesn't recur was no fault of
    the message's. A user's encoder or decoder is never run twice.
    """
    cause: BaseException | None = error
    while isinstance(cause, (SerializationError, ProtocolError, Unsupported)):
        if getattr(cause, "_is_from_users_code", False):
            return
        cause = cause.__cause__
    if cause is None:
        return
    try:
        again()
    except Exception:
        return
    raise cause from None


def too_new(what: str) -> SerializationError:
    return cannot_rebuild(f"it holds {what}, which this release doesn't know. Upgrade msgxfer")


def import_for_message(module: str, needed_for: str) -> ModuleType:
    """Import an optional package. `module` is a constant, never something that was received."""
    try:
        library = importlib.import_module(module)
    except Exception as error:
        raise cannot_rebuild(
            f"it holds {needed_for}, and importing {module} failed ({error}). Install {module}"
        ) from error
    if (why := why_too_old(library)) is not None:
        raise cannot_rebuild(f"it holds {needed_for}. {why}")
    return library


def check_can_send(library: ModuleType) -> None:
    if (why := why_too_old(library)) is not None:
        raise Unsupported(why)

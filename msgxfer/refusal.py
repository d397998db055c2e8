"""How the codec says that a value can't be sent, or can't be rebuilt."""

import importlib
from types import ModuleType

from msgxfer.errors import SerializationError

_SHOWN_STEPS = 12


class Unsupported(Exception):
    """Why one value has no encoding of its own. Pickle may still carry it."""


class Refusal(Exception):
    """Why a message can't be sent. It gathers the path to the culprit as it unwinds."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self._steps: list[str] = []

    def inside(self, step: str) -> None:
        self._steps.append(step)

    def as_error(self) -> SerializationError:
        steps = self._steps[::-1]
        if len(steps) > 2 * _SHOWN_STEPS:
            steps[_SHOWN_STEPS:-_SHOWN_STEPS] = ["..."]
        return SerializationError(f"can't send message{''.join(steps)}: {self.reason}")


def type_name(cls: type) -> str:
    prefix = "" if cls.__module__ in ("builtins", "__main__") else cls.__module__ + "."
    return prefix + cls.__qualname__


def cannot_rebuild(reason: str) -> SerializationError:
    return SerializationError(f"can't rebuild the message here: {reason}")


def too_new(what: str) -> SerializationError:
    return cannot_rebuild(f"it holds {what}, which this release doesn't know. Upgrade msgxfer")


def import_for_message(module: str, needed_for: str) -> ModuleType:
    """Import an optional package. `module` is a constant, never something that was received."""
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise cannot_rebuild(
            f"it holds {needed_for}, and importing {module} failed ({error}). Install {module}"
        ) from error

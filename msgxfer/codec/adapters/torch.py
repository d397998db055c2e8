"""What describes tensors, and torch's named results."""

from collections.abc import Callable
from typing import Any

import torch

from msgxfer.codec.adapters import Fields, exactly


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind is torch.Size:
        return "Size", [exactly(int, length) for length in value]
    if kind is torch.dtype:
        return "dtype", str(value).removeprefix("torch.")
    if kind is torch.device:
        return "device", str(value)
    if kind is vars(torch.return_types).get(kind.__name__):
        return "result", kind.__name__, list(value)
    return None


def _result(name: str, items: list[object]) -> object:
    kind: Any = vars(torch.return_types).get(name)
    if not (isinstance(kind, type) and issubclass(kind, tuple)):
        raise LookupError("the installed torch has no such named result")
    return kind(exactly(list, items))


JOIN: dict[str, Callable[..., object]] = {
    "Size": lambda lengths: torch.Size([exactly(int, each) for each in exactly(list, lengths)]),
    # Not getattr, with which torch imports submodules on demand.
    "dtype": lambda name: exactly(torch.dtype, vars(torch)[name]),
    "device": lambda name: torch.device(exactly(str, name)),
    "result": _result,
}

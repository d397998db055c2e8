"""Fixing the value of a message that will leave later, with as little copying as that takes."""

from typing import Any

from msgxfer.arrays.base import aligned_empty
from msgxfer.arrays.memory import fill, flat_view
from msgxfer.arrays.ownership import unreachable
from msgxfer.payload import Part


def without_live_sources(parts: list[Any]) -> list[Part]:
    """Strided and GPU arrays are read late, so each is replaced by one that nobody can change."""
    return [part if type(part) in (bytes, memoryview) else part.snapshot() for part in parts]


class Snapshot:
    """Gives, for a piece of these parts, one that nobody can change."""

    def __init__(self, parts: list[Any]) -> None:
        self._private = unreachable([part for part in parts if type(part) is memoryview])

    def __call__(self, piece: Any) -> Any:
        if type(piece) is not memoryview or id(piece.obj) in self._private:
            return piece
        copy = aligned_empty(len(piece))
        fill(copy, piece, 0)
        return flat_view(copy)

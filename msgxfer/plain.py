"""Shortcuts for the commonest message: one C-ordered NumPy array of numbers.

They only remember what the codec said about an earlier array of the same dtype and shape.
"""

from typing import Any

import numpy as np
import numpy.typing as npt

from msgxfer import buffers
from msgxfer.codec.encoder import NUMERIC_FORMS
from msgxfer.frames import encode, read_plan
from msgxfer.payload import Plan

_REMEMBERED = 4096
_LONGEST_HEADER = 128

_ndarray = np.ndarray
_empty = np.empty


class Layout:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nbytes = plan.nbytes
        self._shape: Any = plan.shape
        self._dtype = plan.dtype
        self._is_small = plan.nbytes < buffers.ALIGNED_FROM

    def fits(self, out: Any) -> bool:
        return out is None or bool(out.dtype is self._dtype and out.shape == self._shape)

    def view(self, memory: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return _ndarray(self._shape, self._dtype, memory)

    def allocate(self) -> npt.NDArray[Any]:
        if self._is_small:
            return _empty(self._shape, self._dtype)
        return buffers.allocate_aligned(self._shape, self._dtype, self.nbytes, "C")


# By the dtype's identity, since equal dtypes can differ in their metadata.
_headers: dict[int, dict[tuple[int, ...], bytes]] = {key: {} for key in NUMERIC_FORMS}
_layouts: dict[bytes, Layout] = {}


def header_of(obj: Any) -> bytes | None:
    """The header of a plain array, whose payload is its own buffer. None for anything else."""
    if type(obj) is not _ndarray:
        return None
    by_shape = _headers.get(id(obj.dtype))
    if by_shape is None or not obj.flags.c_contiguous:
        return None
    shape = obj.shape
    header = by_shape.get(shape)
    if header is None:
        if len(by_shape) >= _REMEMBERED:
            by_shape.clear()
        header = by_shape[shape] = encode(obj, False)[0]
    return header


def layout_of(header: bytes) -> Layout | None:
    """None unless the header is a plain array's. Raises ProtocolError."""
    if len(header) > _LONGEST_HEADER:
        return None
    layout = _layouts.get(header)
    if layout is None:
        plan = read_plan(header)
        if not plan.plain:
            return None
        if len(_layouts) >= _REMEMBERED:
            _layouts.clear()
        layout = _layouts[header] = Layout(plan)
    return layout

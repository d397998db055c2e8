"""Messages whose bytes are stored in golden.json. Add to both, and never change an entry."""

import collections
import dataclasses
import datetime as dt
import json
from pathlib import Path

import numpy as np

from msgxfer.codec.registry import register

STORED = json.loads(Path(__file__).with_name("golden.json").read_text())


@dataclasses.dataclass
class Reading:
    sensor: str
    value: float


register(Reading, name="golden.Reading")

_shared = np.array([1, 2], "<u2")
_masked = np.ma.array(np.array([1, 2], "<i4"), mask=[0, 1], fill_value=7)
_inner = np.dtype([("x", "u1"), (("Y", "y"), ">f4", (2,))], align=True)

MESSAGES = {
    "array": np.arange(6, dtype="<f4").reshape(2, 3),
    "fortran": np.arange(6, dtype=">i2").reshape(2, 3).T,
    "records": np.ones(2, [("in", _inner), ("t", np.dtype("<M8[ms]", metadata={"k": 1}))]),
    "recarray": np.ones(1, [("a", "<i2")]).view(np.recarray),
    "bytes": b"raw",
    "plain": {"a": [1, -2.5, None, True], 3: "é\udc80", b"k": b"v"},
    "python": [(1,), {2}, frozenset({3}), {(4,): 5}, collections.OrderedDict(a=1), -(2**70), 1j],
    "times": [
        dt.date(2024, 2, 29),
        dt.time(1, 2, 3, 4, fold=1),
        dt.datetime(2024, 2, 29, 1, 2, 3, 4, dt.timezone(dt.timedelta(hours=2), "EET")),
    ],
    "frames": {"a": _shared, "b": bytearray(b"xy"), "c": _shared, "d": np.zeros((0, 2), "<U2")},
    "scalars": [np.float32(1.5), np.timedelta64(3, "s"), np.str_("s"), np.void(b"v")],
    "masked": [_masked, _masked],
    "objects": [np.array([1, "a"], object), np.array([(1, "a")], [("n", "u1"), ("o", "O")])],
    "registered": Reading("t", 0.5),
}
if hasattr(np.dtypes, "StringDType"):
    MESSAGES["strings"] = np.array(["é", None, "bc"], np.dtypes.StringDType(na_object=None))

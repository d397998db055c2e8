"""Values whose bytes, as release 0.2.0 wrote them, are in golden_adapted.json. Never change one."""

import collections
import datetime as dt
import decimal
import fractions
import json
import pathlib
import uuid
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from scipy import sparse

STORED = json.loads(pathlib.Path(__file__).with_suffix(".json").read_text())

_text = np.dtype("O", metadata={"vlen": str})
_times = pd.DatetimeIndex(["2020-03-29", None]).as_unit("s")
_tied = np.arange(3.0)

PLAIN = {
    "standard": [
        *[pathlib.PosixPath("/a"), pathlib.PurePosixPath("b"), pathlib.PureWindowsPath("C:/c")],
        *[uuid.UUID(int=5), decimal.Decimal("0.10"), fractions.Fraction(1, 3), ...],
        *[range(9, 0, -3), slice(1, None), collections.deque([1], 5), collections.Counter("aba")],
        collections.defaultdict(list, a=[1]),
    ],
    "zone": dt.datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
    "numpy": [np.dtype(">f4"), _text, np.array(["a"], _text), np.ones((1, 2)).view(np.matrix)],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cuda:1"), torch.arange(3).topk(1)],
    "tied": [_tied, _tied[:]],
    "pandas scalars": [
        *[pd.NA, pd.NaT, pd.Timestamp("2020-01-01", tz="Asia/Tokyo"), pd.Timedelta(1, "s")],
        *[pd.Period("2020-03"), pd.Interval(1, 2), pd.Int8Dtype(), pd.CategoricalDtype(["a"])],
    ],
}
TABLES = {
    "frame": pd.DataFrame(
        {
            "number": [1.5, np.nan],
            "objects": [(1,), None],
            "text": pd.array(["a", None], "string[pyarrow]"),
            "python text": pd.array(["a", None], "string[python]"),
            "category": pd.Categorical([2, None], [2, 1], ordered=True),
            "nullable": pd.array([1, None], "UInt16"),
            "zoned": _times.tz_localize("Europe/Oslo"),
            "period": _times.to_period("Q"),
            "interval": pd.interval_range(0, 2),
            "arrow": pd.array([1, None], "int8[pyarrow]"),
        }
    ),
    "frequency": pd.Series([1, 2], pd.date_range("2020", periods=2, freq="2W"), name="n"),
    "levels": pd.MultiIndex.from_tuples([(1, 2.5), (1, None)], names=["x", None]),
    "times": _times.array,
    "table": pa.table({"a": pa.array(["a", None]).dictionary_encode()}, metadata={"k": "v"}),
    "batch": pa.record_batch([[[1], None]], ["a"]),
    "chunks": pa.chunked_array([[1], [2]]),
    **{
        name: getattr(sparse, name)(np.eye(2, 3))
        for name in ("csr_array", "csc_matrix", "coo_array")
    },
}

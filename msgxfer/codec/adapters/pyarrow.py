"""Arrow tables, record batches and chunked arrays, as Arrow's IPC stream."""

import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from msgxfer.codec.adapters import Fields, Pieces, exactly
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message

# Earlier releases unpickle an extension type that a stream names.
_SAFE_FROM_VERSION = 15
# Fields of the flatbuffer tables in Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _COMPRESSION = 2, 1, 3


class _Collector:
    """A file that keeps what it is given. Arrow gives it the table's own buffers."""

    closed = False

    def __init__(self) -> None:
        self.pieces = Pieces()

    def write(self, data: Any) -> None:
        if len(data):
            self.pieces.append(memoryview(data).cast("B"))


def split(value: Any) -> Fields | None:
    kind = type(value)
    if kind not in (pa.Table, pa.RecordBatch, pa.ChunkedArray):
        return None
    if not getattr(value, "is_cpu", True):
        raise Unsupported("it is Arrow data that is not in host memory")
    table = pa.table([value], [""]) if kind is pa.ChunkedArray else value
    for column in table.columns:
        # A cast can leave values of these types that the receiver's check would refuse.
        if re.search("date64|time32|time64|decimal", str(column.type)):
            column.validate(full=True)
    file = _Collector()
    # Given, since the default ones follow environment variables.
    with pa.ipc.new_stream(
        file, table.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)
    ) as out:
        out.write(table)
    return kind.__name__, file.pieces, _count_extensions(table.schema)


def _count_extensions(schema: Any) -> int:
    return sum(str(each).count("extension<") for each in schema.types)


def _read(stream: Any, extensions: int, take: Callable[[Any], Any]) -> Any:
    if int(pa.__version__.partition(".")[0]) < _SAFE_FROM_VERSION:
        raise cannot_rebuild(f"it needs pyarrow {_SAFE_FROM_VERSION} or later. Upgrade pyarrow")
    data = pa.py_buffer(exactly(np.ndarray, stream))
    if any(map(_may_be_compressed, pa.ipc.MessageReader.open_stream(data))):
        raise ValueError("it is compressed, and so could take any amount of memory")
    if extensions and b"pandas" in (pa.ipc.open_stream(data).schema.metadata or ()):
        # pandas registers its periods and intervals only when it first converts one.
        import_for_message("pandas", "pandas' Arrow types").array([], "period[D]").__arrow_array__()
    table = take(pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)))
    if _count_extensions(table.schema) < extensions:
        raise cannot_rebuild("it has an Arrow extension type that isn't registered here")
    table.validate(full=True)
    return table


def _may_be_compressed(message: Any) -> bool:
    """Arrow has verified the flatbuffer, but doesn't tell this."""
    if message.metadata_version != pa.MetadataVersion.V5:
        return True
    if message.type == "schema":
        return False
    data = memoryview(message.metadata)
    table = _child(data, struct.unpack_from("<I", data)[0], _HEADER)
    if message.type == "dictionary":
        table = _child(data, table, _DICTIONARY_DATA)
    return bool(_child(data, table, _COMPRESSION))


def _child(data: memoryview, table: int, field: int) -> int:
    """Where the table lies that a field refers to, or 0 if the field is absent."""
    layout = table - struct.unpack_from("<i", data, table)[0]
    if 4 + 2 * field >= struct.unpack_from("<H", data, layout)[0]:
        return 0
    [offset] = struct.unpack_from("<H", data, layout + 4 + 2 * field)
    return int(offset and table + offset + struct.unpack_from("<I", data, table + offset)[0])


def _table(stream: Any, extensions: int) -> Any:
    return _read(stream, extensions, pa.RecordBatchReader.read_all)


JOIN: dict[str, Callable[..., object]] = {
    "Table": _table,
    "RecordBatch": lambda *fields: _read(*fields, pa.RecordBatchReader.read_next_batch),  # type: ignore[call-arg]
    "ChunkedArray": lambda *fields: _table(*fields).column(0),
}

"""Arrow's tables, arrays, scalars and types, each as an IPC stream."""

import re
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from msgxfer.codec.adapters import Fields, Pieces, exactly
from msgxfer.codec.adapters.arrow_slices import needs_no_padding, own_rows
from msgxfer.codec.adapters.arrow_types import map_names, parts_of, with_map_names, without_rules
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message

# Fields of the flatbuffer tables in Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _COMPRESSION = 2, 1, 3
_PANDAS_TYPE = re.compile(rb"pandas\.(period|interval)")
_INTERVALS = {name: vars(pa).get(name) for name in ("MonthDayNano", "DayTime", "Month")}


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
    if not getattr(value, "is_cpu", True):
        raise Unsupported("it is Arrow data that is not in host memory")
    if kind is pa.Table or kind is pa.RecordBatch:
        return kind.__name__, *_written(value)
    if kind is pa.ChunkedArray:
        return "ChunkedArray", *_written(pa.table([value], [""]))
    if isinstance(value, pa.Array):
        return "Array", *_written(pa.record_batch([value], [""]))
    if isinstance(value, pa.Scalar):
        return "Scalar", *_written(pa.table([_array_of(value)], [""]))
    if kind is pa.Schema:
        return "Schema", *_stream(value, [])
    if kind is pa.Field:
        return "Field", *_stream(pa.schema([value]), [])
    if isinstance(value, pa.DataType):
        return "DataType", *_stream(pa.schema([("", value)]), [])
    if kind is pa.Tensor:
        return "Tensor", value.to_numpy(), value.dim_names
    if kind is pa.Buffer or kind is pa.ResizableBuffer:
        return "Buffer", np.frombuffer(value, np.uint8)
    if kind is pa.KeyValueMetadata:
        return "KeyValueMetadata", list(value.items())
    if kind is _INTERVALS.get(kind.__name__):
        return "interval", kind.__name__, list(value)
    return None


def _array_of(scalar: Any) -> Any:
    if not isinstance(scalar, pa.ExtensionScalar):
        return pa.repeat(scalar, 1)
    storage = pa.nulls(1, scalar.type.storage_type)
    return scalar.type.wrap_array(storage if scalar.value is None else _array_of(scalar.value))


def trimmed(value: Any) -> Any:
    kind = type(value)
    if not getattr(value, "is_cpu", True):
        return value
    if kind is pa.Table or kind is pa.RecordBatch:
        columns = list(map(trimmed, value.columns))
        return kind.from_arrays(columns, schema=value.schema) if columns else value
    if kind is not pa.ChunkedArray and not isinstance(value, pa.Array):
        return value
    value.validate()
    return own_rows(value)


def _written(table: Any) -> Fields:
    if columns := [each if needs_no_padding(each) else trimmed(each) for each in table.columns]:
        table = type(table).from_arrays(columns, schema=table.schema)
    # Arrow's writer drops empty chunks, and their dictionaries with them.
    has_categories = type(table) is pa.Table and bool(_dictionaries(table.schema))
    return _stream(table.schema, _batches(table) if has_categories else [table])


def _dictionaries(schema: Any) -> list[Any]:
    parts = (part for kind in schema.types for part in parts_of(kind))
    return [part for part in parts if type(part) is pa.DictionaryType]


def _batches(table: Any) -> Iterator[Any]:
    """Like `Table.to_batches`, but with the empty ones."""
    columns, schema = [column.chunks for column in table.columns], table.schema
    queues = list(map(deque, columns))
    while any(queues):
        heads = [
            queue.popleft() if queue else chunks[-1][:0] if chunks else pa.nulls(0, field.type)
            for queue, chunks, field in zip(queues, columns, schema, strict=True)
        ]
        rows = min(map(len, heads))
        for number, head in enumerate(heads):
            if len(head) > rows:
                heads[number] = head[:rows]
                queues[number].appendleft(head[rows:])
        yield pa.RecordBatch.from_arrays(heads, schema=schema)


def _stream(schema: Any, batches: Iterable[Any]) -> Fields:
    if any(type(each.value_type) is pa.DictionaryType for each in _dictionaries(schema)):
        raise Unsupported("it is a dictionary of a dictionary, which Arrow's streams can't hold")
    file = _Collector()
    # Given, since the default ones follow environment variables.
    with pa.ipc.new_stream(file, schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as out:
        for batch in batches:
            out.write(batch)
    names = [name for kind in schema.types for name in map_names(kind)]
    has_own_names = names != ["key", "value"] * (len(names) // 2)
    return file.pieces, _count_extensions(schema), names if has_own_names else None


def _count_extensions(schema: Any) -> int:
    return sum(str(each).count("extension<") for each in schema.types)


def _read(take: Callable[[Any], Any], stream: Any, extensions: int, names: Any = None) -> Any:
    data = pa.py_buffer(exactly(np.ndarray, stream))
    if any(map(_may_be_compressed, pa.ipc.MessageReader.open_stream(data))):
        raise ValueError("it is compressed, and so could take any amount of memory")
    if extensions and _PANDAS_TYPE.search(pa.ipc.read_message(data).metadata):
        # pandas registers its periods and intervals only when it first converts one.
        import_for_message("pandas", "pandas' Arrow types").array([], "period[D]").__arrow_array__()
    table = take(pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)))
    if _count_extensions(table.schema) < extensions:
        raise cannot_rebuild("it has an Arrow extension type that isn't registered here")
    table.validate()
    for column in table.columns:
        _validate(column)
    return table if names is None else _renamed(table, names)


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


def _validate(column: Any) -> None:
    """Check all that Arrow's code relies on.

    Its full check also has rules for values, which its own casts and readers break: a `date64` may
    have a time of day, or a decimal more digits than its precision.
    """
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        _viewed(column, without_rules(column.type)).validate(full=True)


def _viewed(column: Any, kind: Any) -> Any:
    """Arrow's own `view` gives a nested run-end encoded array the length of its parent."""
    if type(column) is pa.ChunkedArray:
        return pa.chunked_array([_viewed(chunk, kind) for chunk in column.chunks], kind)
    restore, [layout] = column.__reduce__()
    return restore(_retyped(layout, kind))


def _retyped(layout: Any, kind: Any) -> Any:
    _, length, null_count, offset, buffers, children, dictionary = layout
    storage = getattr(kind, "storage_type", kind)
    children = [_retyped(child, storage.field(at).type) for at, child in enumerate(children)]
    dictionary = dictionary and _retyped(dictionary, storage.value_type)
    return kind, length, null_count, offset, buffers, children, dictionary


def _renamed(table: Any, names: list[str]) -> Any:
    row = with_map_names(pa.struct(table.schema), iter(exactly(list, names)))
    columns = [
        column
        if column.type.equals(field.type, check_metadata=True)
        else _viewed(column, field.type)
        for column, field in zip(table.columns, row, strict=True)
    ]
    return type(table).from_arrays(columns, schema=pa.schema(list(row), table.schema.metadata))


def _part_of_table(take: Callable[[Any], object]) -> Callable[..., object]:
    read = partial(_read, pa.RecordBatchReader.read_all)
    return lambda *fields: take(read(*fields))


JOIN: dict[str, Callable[..., object]] = {
    "Table": _part_of_table(lambda table: table),
    "RecordBatch": partial(_read, pa.RecordBatchReader.read_next_batch),
    "ChunkedArray": _part_of_table(lambda table: table.column(0)),
    "Array": _part_of_table(lambda table: table.column(0).chunk(0)),
    "Scalar": _part_of_table(lambda table: table.column(0)[0]),
    "Schema": _part_of_table(lambda table: table.schema),
    "Field": _part_of_table(lambda table: table.field(0)),
    "DataType": _part_of_table(lambda table: table.field(0).type),
    "Tensor": lambda values, names: pa.Tensor.from_numpy(
        exactly(np.ndarray, values), exactly(list, names)
    ),
    "Buffer": lambda data: pa.py_buffer(exactly(np.ndarray, data).view(np.uint8)),
    "KeyValueMetadata": lambda pairs: pa.KeyValueMetadata(exactly(list, pairs)),
    "interval": lambda name, parts: _INTERVALS[name](exactly(list, parts)),
}

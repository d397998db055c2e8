"""NumPy dtypes to and from their description in a header.

Most dtypes have a name. Records, subarrays and dtypes with metadata are a packed msgpack map.
"""

import re
import sys
from typing import Any, TypeAlias

import msgpack
import numpy as np

from msgxfer.arrays.memory import numeric_code
from msgxfer.errors import ProtocolError, SerializationError, quote_peer
from msgxfer.header import NUMERIC, DtypeSpec, builtin_name
from msgxfer.refusal import Unsupported, cannot_rebuild, import_for_message, too_new

Dtype: TypeAlias = np.dtype[Any]

MAX_NUMPY_DIMENSIONS = 32 if np.__version__.startswith("1.") else 64
NATIVE = "<" if sys.byteorder == "little" else ">"

NUMERIC_NAMES: dict[int, DtypeSpec] = {dtype.num: name for name, dtype in NUMERIC.items()}

_MAX_NESTING = 32
_MAX_SPEC_BYTES = 4 * 2**20
_LONG_DOUBLE_BITS = np.finfo(np.longdouble).nmant
_METADATA_TYPES = (str, bytes, int, float, bool, type(None))

_STANDARD = re.compile(
    r"\|[biu]1|\|O|[<>]([iu][248]|[qQ]|f[248]|c8|c16)|(\|[SV]|[<>]U)(0|[1-9][0-9]{0,9})"
    r"|[<>][mM]8(\[([1-9][0-9]{0,9})?([YMWDhms]|[munpfa]s)\])?"
)
_LONG_DOUBLE = re.compile(r"([<>][fc][0-9]{2}):([0-9]{2,3})")
_EXTENSION = re.compile(r"[<>]((b?float|b?complex|u?int)[0-9][a-z0-9_]*)")


def _name(dtype: Dtype) -> str:
    scalar = dtype.type
    if scalar.__module__ == "ml_dtypes" and dtype.isnative:
        return NATIVE + scalar.__name__
    if scalar in (np.longdouble, np.clongdouble) and _LONG_DOUBLE_BITS != 52:
        return f"{dtype.str}:{_LONG_DOUBLE_BITS}"
    if type(dtype).__module__ != "numpy.dtypes" or not _STANDARD.fullmatch(dtype.str):
        raise Unsupported(f"the dtype {dtype!r} has no portable description")
    if scalar.__module__ != "numpy":
        raise Unsupported(f"the dtype {dtype!r} has a scalar type of its own")
    return builtin_name(dtype)


def describe(dtype: Dtype) -> DtypeSpec:
    """Raises Unsupported unless `resolve` would give the same dtype back."""
    name = NUMERIC_NAMES.get(numeric_code(dtype))
    if name is not None:
        return name
    description = _describe(dtype, 0)
    if isinstance(description, str):
        return description
    try:
        packed = msgpack.packb(description, unicode_errors="surrogatepass")
    except OverflowError:
        raise Unsupported("its dtype's metadata holds an integer of over 64 bits") from None
    if len(packed) > _MAX_SPEC_BYTES:
        raise Unsupported(f"describing its dtype takes over {_MAX_SPEC_BYTES} bytes")
    return packed


def _describe(dtype: Dtype, depth: int) -> str | dict[str, Any]:
    if depth > _MAX_NESTING:
        raise Unsupported(f"its dtype is nested more than {_MAX_NESTING} deep")
    description: dict[str, Any]
    if dtype.names is not None:
        description = _describe_record(dtype, depth)
    elif dtype.subdtype is not None:
        description = {"base": _describe(dtype.base, depth + 1), "shape": dtype.shape}
    elif dtype.metadata is None:
        return _name(dtype)
    else:
        description = {"base": _name(dtype)}
    if dtype.metadata is not None:
        description["metadata"] = metadata = dict(dtype.metadata)
        if not _is_simple_metadata(metadata):
            raise Unsupported("its dtype's metadata holds more than strings, bytes and numbers")
    return description


def _is_simple_metadata(value: object, depth: int = 0) -> bool:
    if type(value) is not dict:
        return type(value) in _METADATA_TYPES
    return depth < _MAX_NESTING and all(
        type(key) is str and _is_simple_metadata(item, depth + 1) for key, item in value.items()
    )


def _describe_record(dtype: Any, depth: int) -> dict[str, Any]:
    if dtype.type not in (np.void, np.record):
        raise Unsupported(f"the dtype {dtype!r} has both fields and a scalar type")
    fields = []
    by_name = dtype.fields
    for name in dtype.names:
        field, offset, *title = by_name[name]
        if title and type(title[0]) is not str:
            raise Unsupported(f"the title of its field {name!r} is not a string")
        fields.append([str(name), _describe(field, depth + 1), offset, *title])
    return {
        "fields": fields,
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
        "record": dtype.type is np.record,
    }


def resolve(spec: DtypeSpec) -> Dtype:
    """Make the dtype, which may hold objects. Raises SerializationError or ProtocolError.

    Records aren't cached: their names can be changed in place, so messages must not share one.
    """
    dtype = NUMERIC.get(spec)
    if dtype is not None:
        return dtype
    try:
        if isinstance(spec, str):
            return _resolve_name(spec)
        if len(spec) > _MAX_SPEC_BYTES:
            raise ValueError("too long")
        # Skipping first shows that the lengths which arrays claim are real.
        reader = msgpack.Unpacker(max_buffer_size=len(spec))
        reader.feed(spec)
        reader.skip()
        description = msgpack.unpackb(spec, unicode_errors="surrogatepass", max_ext_len=0)
        try:
            return _resolve(description, 0, as_selections=False)
        except ValueError:
            # A selection such as `dtype[["x"]]` still says that it is aligned, but NumPy nests it
            # at any offset. The description doesn't tell it from a whole record.
            return _resolve(description, 0, as_selections=True)
    except SerializationError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(
            f"malformed message header: bad dtype {quote_peer(spec)}: {quote_peer(str(error))}"
        ) from None


def extension_name(spec: DtypeSpec) -> str | None:
    """The bare name of a dtype that NumPy itself lacks, such as "bfloat16"."""
    match = _EXTENSION.fullmatch(spec) if isinstance(spec, str) else None
    if match is None:
        return None
    if spec[0] != NATIVE:
        raise cannot_rebuild(f"it holds {match[1]} values in the other byte order")
    return match[1]


def _resolve_name(name: str) -> Dtype:
    if _STANDARD.fullmatch(name):
        # Older versions of NumPy let a long string's size wrap around.
        if name[1] in "SUV" and int(name[2:]) * (4 if name[1] == "U" else 1) >= 2**31:
            raise ValueError("too wide")
        return np.dtype(name)
    if match := _LONG_DOUBLE.fullmatch(name):
        dtype = np.dtype(name[0] + ("g" if name[1] == "f" else "G"))
        if (dtype.str, _LONG_DOUBLE_BITS) != (match[1], int(match[2])):
            raise cannot_rebuild(
                f"it holds long doubles ({name}) that differ from this machine's "
                f"({dtype.str}:{_LONG_DOUBLE_BITS}). Send them as float64"
            )
        return dtype
    if extension := extension_name(name):
        scalar = getattr(import_for_message("ml_dtypes", f"{extension} values"), extension, None)
        if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
            raise cannot_rebuild(f"the installed ml_dtypes has no {extension}. Upgrade it")
        return np.dtype(scalar)
    raise too_new(f"the dtype {quote_peer(name)}")


def _resolve(description: Any, depth: int, *, as_selections: bool) -> Dtype:
    if type(description) is str:
        return _resolve_name(description)
    if type(description) is not dict or depth > _MAX_NESTING:
        raise ValueError("neither a name nor a map, or nested too deep")
    if "fields" in description:
        dtype = _resolve_record(description, depth, as_selections=as_selections)
    else:
        dtype = _resolve(description["base"], depth + 1, as_selections=as_selections)
        if "shape" in description:
            shape = tuple(description["shape"])
            if not all(type(length) is int for length in shape):
                raise ValueError("a subarray's shape holds something other than a length")
            dtype = np.dtype((dtype, shape))
    if "metadata" in description:
        dtype = np.dtype(dtype, align=dtype.isalignedstruct, metadata=description["metadata"])
    return dtype


def _resolve_record(description: dict[str, Any], depth: int, *, as_selections: bool) -> Dtype:
    fields, itemsize = description["fields"], description["itemsize"]
    layout: Any = {"names": [], "formats": [], "offsets": [], "titles": [], "itemsize": itemsize}
    for name, field, offset, *title in fields:
        field_dtype = _resolve(field, depth + 1, as_selections=as_selections)
        # NumPy's own check of this overflows.
        if type(offset) is not int or not 0 <= offset <= itemsize - field_dtype.itemsize:
            raise ValueError("a field lies outside its record")
        layout["names"].append(name)
        layout["formats"].append(field_dtype)
        layout["offsets"].append(offset)
        layout["titles"].append(title[0] if title else None)
    dtype: Dtype = np.dtype(layout, align=bool(description["aligned"]))
    if as_selections and dtype.alignment > 1:
        dtype = dtype[layout["names"]]
    return np.dtype((np.record, dtype)) if description["record"] else dtype


def has_padding(dtype: Dtype) -> bool:
    """Whether an item has bytes that belong to none of its fields."""
    record: Any = dtype.base
    if record.names is None:
        return False
    end = 0
    fields = record.fields
    for field, offset, *_ in sorted((fields[name] for name in record.names), key=lambda f: f[1]):
        if offset > end or has_padding(field):
            return True
        end = max(end, offset + field.itemsize)
    return bool(end < record.itemsize)

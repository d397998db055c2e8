"""Arrow types with some of their parts replaced, for seeing the same memory in another way."""

import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

_HAS_RULES = re.compile("date64|time32|time64|decimal")
_LISTS = {
    "ListType": "list_",
    "LargeListType": "large_list",
    "ListViewType": "list_view",
    "LargeListViewType": "large_list_view",
}


def without_rules(kind: Any) -> Any:
    """With plain bytes in place of the types whose values Arrow has rules for."""
    if isinstance(kind, pa.BaseExtensionType):
        return without_rules(kind.storage_type)
    if _HAS_RULES.match(str(kind)):
        return pa.binary(kind.bit_width // 8)
    fields = [pa.field(each.name, without_rules(each.type)) for each in _fields_of(kind)]
    if isinstance(kind, pa.MapType):
        fields[0] = fields[0].with_nullable(False)
    return _made_of(kind, fields)


def parts_of(kind: Any) -> Iterator[Any]:
    """The type and all those within it. An extension type stands for its storage."""
    kind = getattr(kind, "storage_type", kind)
    yield kind
    for field in _fields_of(kind):
        yield from parts_of(field.type)


def map_names(kind: Any) -> Iterator[str]:
    """The names of the keys and items of the maps in it, which Arrow's reader leaves out."""
    for field in _fields_of(kind):
        if isinstance(kind, pa.MapType):
            yield field.name
        yield from map_names(field.type)


def with_map_names(kind: Any, names: Iterator[str]) -> Any:
    fields = []
    for field in _fields_of(kind):
        named = field.with_name(next(names)) if isinstance(kind, pa.MapType) else field
        fields.append(named.with_type(with_map_names(field.type, names)))
    return _made_of(kind, fields)


def _fields_of(kind: Any) -> list[Any]:
    if isinstance(kind, pa.MapType):
        return [kind.key_field, kind.item_field]
    if isinstance(kind, pa.DictionaryType):
        return [pa.field("", kind.value_type)]
    return [kind.field(number) for number in range(kind.num_fields)]


def _made_of(kind: Any, fields: list[Any]) -> Any:
    if not fields:
        return kind
    if isinstance(kind, pa.DictionaryType):
        return pa.dictionary(kind.index_type, fields[0].type, kind.ordered)
    if isinstance(kind, pa.MapType):
        return pa.map_(*fields, kind.keys_sorted)
    if isinstance(kind, pa.RunEndEncodedType):
        return pa.run_end_encoded(fields[0].type, fields[1].type)
    if isinstance(kind, pa.StructType):
        return pa.struct(fields)
    if isinstance(kind, pa.UnionType):
        return pa.union(fields, kind.mode, kind.type_codes)
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(fields[0], kind.list_size)
    return getattr(pa, _LISTS[type(kind).__name__])(fields[0])

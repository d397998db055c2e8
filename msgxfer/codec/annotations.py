"""The classes that a class's annotated fields may hold.

Annotations that are text are parsed, and not evaluated. So a name that is undefined, or is imported
only for type checkers, hides none of the others.
"""

import ast
import builtins
import collections.abc
import enum
import inspect
import sys
import typing
from collections.abc import Mapping
from typing import Any, TypeAlias

from msgxfer.codec.classes import is_model

Missing: TypeAlias = tuple[Mapping[str, Any], str]
"""A namespace, and a name that it doesn't have yet."""

# A field of these holds no instance of their arguments.
_NO_INSTANCES = (typing.ClassVar, type, collections.abc.Callable)
_UNDEFINED = object()
# From Python 3.14, an undefined name raises unless this asks for `Format.FORWARDREF`.
_UNEVALUATED: dict[str, Any] = {"format": 3} if sys.version_info >= (3, 14) else {}


class FieldClasses:
    def __init__(self, cls: Any) -> None:
        self.found: list[type] = []
        self.missing: list[Missing] = []
        # By id, since annotations needn't be hashable. Aliases can be recursive.
        self._seen: dict[tuple[int, int], object] = {}
        self._visit_fields(cls)
        # These know more than the annotations do: local names, and the arguments of a generic.
        for field in getattr(cls, "__attrs_attrs__", ()):
            self._visit(field.type, cls)
        if is_model(cls):
            self._visit(cls.__pydantic_generic_metadata__["origin"], cls)
        for field in getattr(cls, "__pydantic_fields__", {}).values():
            self._visit(field.annotation, cls)
        if hasattr(cls, "__pydantic_validator__"):
            # It is the zone of each datetime that pydantic parses.
            self._visit(sys.modules["pydantic_core"].TzInfo, cls)

    def _visit_fields(self, cls: type) -> None:
        for base in cls.__mro__:
            for annotation in inspect.get_annotations(base, **_UNEVALUATED).values():
                self._visit(annotation, base)
            for generic in vars(base).get("__orig_bases__", ()):
                self._visit(list(typing.get_args(generic)), base)

    def _visit(self, annotation: Any, owner: Any) -> None:
        if isinstance(annotation, typing.ForwardRef):
            # Python 3.14 keeps here the parts that it could evaluate.
            for part in (getattr(annotation, "__extra_names__", None) or {}).values():
                self._visit(part, owner)
            annotation = annotation.__forward_arg__
        key = id(annotation), id(owner)
        if key not in self._seen:
            self._seen[key] = annotation
            visit = self._visit_text if isinstance(annotation, str) else self._visit_object
            visit(annotation, owner)

    def _visit_object(self, annotation: Any, owner: Any) -> None:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Literal:
            self._visit([type(value) for value in arguments], owner)
        elif origin is typing.Annotated:
            self._visit(arguments[0], owner)
        elif origin is not None:
            if not _holds_no_instances(origin):
                self._visit([origin, *arguments], owner)
        elif type(annotation) is list:
            for each in annotation:
                self._visit(each, owner)
        elif isinstance(annotation, type):
            self.found.append(annotation)
            if hasattr(annotation, "__required_keys__"):  # A TypedDict.
                self._visit_fields(annotation)
        elif isinstance(annotation, typing.TypeVar):
            self._visit([annotation.__bound__, *annotation.__constraints__], owner)
        elif isinstance(annotation, typing.NewType):
            self._visit(annotation.__supertype__, owner)
        elif type(annotation).__name__ == "TypeAliasType":
            try:
                self._visit(annotation.__value__, annotation)
            except NameError as error:
                self.missing.append((_globals_of(annotation), str(error.name)))

    def _visit_text(self, text: str, owner: Any) -> None:
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, ValueError):
            return  # Any text is allowed as an annotation.
        self._visit_node(tree.body, owner)

    def _visit_node(self, node: ast.AST, owner: Any) -> None:
        if isinstance(node, (ast.Name, ast.Attribute)):
            self._visit(self._look_up(node, owner), owner)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            self._visit_text(node.value, owner)
        elif isinstance(node, ast.Subscript):
            self._visit_subscript(node, owner)
        elif isinstance(node, (ast.BinOp, ast.Tuple, ast.Starred)):
            for child in ast.iter_child_nodes(node):
                self._visit_node(child, owner)

    def _visit_subscript(self, node: ast.Subscript, owner: Any) -> None:
        head = self._look_up(node.value, owner)
        if _holds_no_instances(typing.get_origin(head) or head):
            return
        arguments = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if head is typing.Annotated:
            arguments = arguments[:1]
        elif head is typing.Literal:
            arguments = [each for each in arguments if not isinstance(each, ast.Constant)]
        for each in (node.value, *arguments):
            self._visit_node(each, owner)

    def _look_up(self, node: ast.AST, owner: Any) -> object:
        if isinstance(node, ast.Name):
            if node.id == owner.__name__:
                return owner
            inner = getattr(owner, "__dict__", {}).get(node.id)
            if isinstance(inner, type):  # Anything else of that name is a field's default.
                return inner
            return self._get(_globals_of(owner), node.id)
        if not isinstance(node, ast.Attribute):
            return _UNDEFINED
        outer = self._look_up(node.value, owner)
        if isinstance(outer, enum.EnumType):
            return outer
        # Not getattr, with which some packages import their submodules.
        return self._get(vars(outer), node.attr) if hasattr(outer, "__dict__") else _UNDEFINED

    def _get(self, namespace: Mapping[str, Any], name: str) -> object:
        value = namespace.get(name, vars(builtins).get(name, _UNDEFINED))
        if value is _UNDEFINED:
            self.missing.append((namespace, name))
        return value


def _holds_no_instances(origin: object) -> bool:
    return any(origin is each for each in _NO_INSTANCES)


def _globals_of(owner: Any) -> Mapping[str, Any]:
    module = sys.modules.get(owner.__module__)
    return {} if module is None else vars(module)

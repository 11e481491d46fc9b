"""Dataclasses, named tuples and namespaces: containers whose items have names."""

import dataclasses
import functools
from collections.abc import Iterable

from .._arrays.lookup import derives_from
from .._arrays.view import Array, Unsupported
from . import containers
from .classes import find_class, name_of
from .object_kind import Filling, ObjectKind, Replacement, Saving, Surveying, Writer
from .values import Node, Value, child_path, children_of, tag_of


class RecordKind(ObjectKind):
    is_container, tag = True, "$record"

    def owns(self, cls: type) -> bool:
        return (
            _is_named_tuple(cls)
            or (dataclasses.is_dataclass(cls) and not issubclass(cls, dict | list))
            or derives_from(cls, "types", "SimpleNamespace")
            or derives_from(cls, "argparse", "Namespace")
        )

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        containers.KIND.survey(walk, fields_of(value), path)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        fields = {
            name: walk.encode(item, child_path(path, name), writer) for name, item in fields_of(value).items()
        }
        return {self.tag: [list(pair) for pair in fields.items()], "class": name_of(type(value))}

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        is_strict = next(walk.live_parts(value), None) is not None and not walk.has_changed("keys", path)
        if tag_of(node) != self.tag or node["class"][1] != type(value).__qualname__:
            if is_strict and tag_of(node) != "$pickle":
                raise Unsupported(f"a {type(value).__qualname__} here, and not in the checkpoint")
            return containers.replace(walk, value, node, path)
        if not is_strict and not walk.plan.claim(value, node):
            return containers.replace(walk, None, node, path)
        stored, fields = children_of(node) or {}, fields_of(value)
        fill = (
            containers.fill_matching if is_strict or _is_named_tuple(type(value)) else containers.fill_items
        )
        new_fields = fill(walk, fields, stored, path)
        if _is_named_tuple(type(value)):
            return lambda: _build(type(value), new_fields())
        walk.plan.last.append(lambda: _set_fields(value, new_fields()))
        if walk.has_changed("keys", path):
            walk.plan.last += [
                functools.partial(value.__dict__.pop, name)
                for name in getattr(value, "__dict__", {}).keys() - stored.keys()
            ]
        return None

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        is_alike = self.owns(type(like)) and type(like).__qualname__ == node["class"][1]
        cls = type(like) if is_alike else find_class(node["class"], self.owns)
        likes = fields_of(like) if is_alike else {}
        stored = children_of(node) or {}
        if _is_named_tuple(cls) and set(stored) != set(cls._fields):  # type: ignore[attr-defined]
            raise Unsupported(f"a {cls.__qualname__} with other fields in the checkpoint")
        make = functools.partial(walk.make, parameter=parameter)
        return _build(
            cls, {name: make(item, child_path(path, name), likes.get(name)) for name, item in stored.items()}
        )

    def contents(self, value: Value) -> Iterable[Value]:
        return fields_of(value).values()


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def fields_of(record: Value) -> dict[str, Value]:
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    declared = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    in_slots = {field.name: getattr(record, field.name) for field in declared if hasattr(record, field.name)}
    return in_slots | dict(getattr(record, "__dict__", {}))


def _build(cls: Value, fields: dict[str, Value]) -> Value:
    """Runs none of the class's own code."""
    if _is_named_tuple(cls):
        return tuple.__new__(cls, [fields[name] for name in cls._fields])
    record = cls.__new__(cls) if derives_from(cls, "types", "SimpleNamespace") else object.__new__(cls)
    _set_fields(record, fields)
    return record


def _set_fields(record: Value, fields: dict[str, Value]) -> None:
    """Fields that the checkpoint lacks stay, as a new option in a Namespace should."""
    for name, item in fields.items():
        object.__setattr__(record, name, item)  # also if the dataclass is frozen


KIND = RecordKind()

"""The mark for a part of a state that all ranks share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from .object_kind import Filling, ObjectKind, Saving, Surveying, Writer
from .values import Node, Value

T = TypeVar("T")


@dataclass
class Replicated(Generic[T]):
    """Marks part of a state as the same on every rank.

    A save stores its tensors once, and rank 0's where they differ. A load on another number of
    ranks gives all of them rank 0's, and puts a plain value in .value.
    """

    value: T


class OfFirstRank(Replicated[T]):
    """All ranks have such tensors, which may differ. Only rank 0's are stored, and none are compared."""


class ReplicatedKind(ObjectKind):
    is_container = True

    def owns(self, cls: type) -> bool:
        return issubclass(cls, Replicated)

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        walk.visit(value.value, path)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        walk.document["replicated"].append(path)
        return walk.encode(
            value.value, path, Writer.RANK_0 if isinstance(value, OfFirstRank) else Writer.ANY_RANK
        )

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        walk.plan.replicated_paths.append(path)
        if replacement := walk.fill(value.value, node, path):
            walk.plan.last.append(lambda: setattr(value, "value", replacement()))

    def contents(self, value: Value) -> Iterable[Value]:
        return [value.value]


KIND = ReplicatedKind()

"""Loads arrays that cannot be filled in place. Each is read into a draft, and then made anew."""

from collections.abc import Iterator
from dataclasses import dataclass

from .._arrays.immutable import Draft, ImmutableKind
from .._arrays.memory import Memory
from .._arrays.numpy import array_at
from .._arrays.registry import array_kind, installed, kind_of_tag
from .._arrays.view import LIBRARY_NAMES, Array, Unsupported
from .._arrays.windows import Window, is_grown
from .object_kind import Filling, Replacement
from .plan import Plan
from .values import Node, tag_of


@dataclass
class _Order:
    draft: Draft
    plan: Plan
    # The plan's blocks, one for each of the draft's views.
    blocks: list[int]
    array: Array = None


class Drafts:
    """Those of one candidate.

    A walk can put an array into a new value only once the array exists. If it has had to, is_due is set,
    and the state is to be walked again after build.
    """

    def __init__(self) -> None:
        self.is_due = False
        self._orders: dict[tuple[str, str], _Order] = {}

    @property
    def is_empty(self) -> bool:
        return not self._orders

    def make(self, walk: Filling, kind: ImmutableKind, like: Array | None, node: Node, path: str) -> Array:
        """Returns None before build."""
        fits = like is not None and (walk.fits(like, node) or walk.converts(like, node))
        order = self._order(walk, kind, like, node, path, is_alike=fits)
        self.is_due |= order.array is None
        return order.array

    def fill(
        self, walk: Filling, kind: ImmutableKind, like: Array | None, node: Node, path: str
    ) -> Replacement:
        """The array must have like's type and shape, if there is a like."""
        order = self._order(walk, kind, like, node, path, is_alike=like is not None)
        return lambda: order.array

    def _order(
        self, walk: Filling, kind: ImmutableKind, like: Array | None, node: Node, path: str, *, is_alike: bool
    ) -> _Order:
        name = node[tag_of(node)]
        if (path, name) in self._orders:
            return self._orders[path, name]
        if is_alike and kind.view(like).form.packed != node.get("dtype"):
            raise Unsupported(f"{like.dtype} here, and of another type in the checkpoint")  # type: ignore[union-attr]
        # Training may have spread the array otherwise than the script first does.
        moved = walk.stored_changes.get("placement", {})
        goes_as_saved = like is None or (path in moved and moved[path] == kind.placement(like))
        others = _arrays_of(kind, like, walk) if goes_as_saved else None
        draft = kind.draft(like, node, None if is_alike else _outline(walk, node), others)
        stored = walk.stored(node) if is_alike and walk.converts(like, node) else None
        if stored and is_grown(kind.view(like).form.shape, stored.shape):
            draft.start_from(like)
        order = self._orders[path, name] = _Order(draft, walk.plan, [])
        for view in draft.views:
            walk.plan.read(
                name, Window(view, stored.dtype, stored.shape) if stored else view, path, order.blocks
            )
        return order

    def build(self, memory: Memory) -> None:
        """Makes the arrays whose blocks have just been read. They no longer need the memory afterward."""
        orders = [order for order in self._orders.values() if order.array is None]
        for order in orders:
            blocks, parts = order.plan.blocks, []
            for view, index in zip(order.draft.views, order.blocks, strict=True):
                if blocks.views[index] is view and view.form.size:
                    parts.append(array_at(memory, blocks.positions[index], view))
                else:
                    blocks.copy_in(memory, [index])
                    parts.append(view.array)
            order.array = order.draft.build(parts)
        for order in orders:
            order.draft.wait(order.array)
        self.is_due = False


def maker_of(node: Node, like: object) -> ImmutableKind | None:
    """Returns the kind that is to make a stored array, if it is immutable. like's library comes first."""
    stored = kind_of_tag(tag_of(node))
    kind = stored and (array_kind(type(like)) or installed(stored))
    return kind if isinstance(kind, ImmutableKind) else None


def _outline(walk: Filling, node: Node) -> tuple[str, tuple[int, ...]]:
    stored = walk.stored(node)
    assert stored
    return (
        (node["dtype"], stored.shape[:-1]) if "dtype" in node else (LIBRARY_NAMES[stored.dtype], stored.shape)
    )


def _arrays_of(kind: ImmutableKind, first: Array | None, walk: Filling) -> Iterator[Array]:
    yield first
    yield from (array for array in walk.survey.arrays.values() if array_kind(type(array)) is kind)

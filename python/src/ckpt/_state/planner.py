"""The walk of a load: it matches a state with a stored document, and plans the changes."""

import base64
import pickle
from collections.abc import Iterator

from .._arrays import registry as arrays
from .._arrays.array_kind import ArrayKind, DistributedKind
from .._arrays.registry import array_kind, kind_of_tag
from .._arrays.view import LIBRARY_NAMES, Array, Unsupported, View
from .._engine import collector
from .._engine.load import Candidate
from .._types import Ranks
from . import containers, values
from .object_kind import Replacement
from .plan import Plan
from .registry import live_parts, object_kind
from .values import Node, Value, child_path, children_of, tag_of


class Planner:
    """The Filling that kinds are handed. It changes nothing itself, and reads no tensor."""

    def __init__(self, candidate: Candidate, document: Node, ranks: Ranks, *, allow_pickle: bool) -> None:
        self.plan = Plan()
        self.ranks, self.saved_world_size = ranks, candidate.world_size
        self.document = document
        self._candidate = candidate
        self._allow_pickle = allow_pickle
        self._by_address: dict[int, int] = {}
        self._made: dict[tuple[str, str], Array] = {}

    @collector.paused()
    def fill_state(self, state: Value, stored: dict[Value, Node]) -> None:
        """Plans for the keys that the state has. The checkpoint may have more."""
        wanted = {key: stored[key] for key in state if key in stored}
        containers.fill_in_place(self, state, dict(state), wanted, "")

    def document_of(self, rank: int) -> Node:
        return self._candidate.values(rank)

    def live_parts(self, value: Value) -> Iterator[Value]:
        return live_parts(value)

    def fill(self, value: Value, node: Node, path: str) -> Replacement | None:
        try:
            library = array_kind(type(value))
            if library and type(node) is dict and library.tag in node:  # by far the most common
                self._fill_view(library.view(value), node[library.tag], node, path)
            elif library and tag_of(node) != "$pickle":
                self._fill_from_other_kind(library, value, node, path)
            elif kind := object_kind(type(value)):
                return kind.fill(self, value, node, path)
            else:
                return containers.replace(self, value, node, path)
        except Unsupported as what:
            self.plan.misfit(path, f"is {what}")
        return None

    def _fill_from_other_kind(self, kind: ArrayKind, array: Array, node: Node, path: str) -> None:
        stored = kind_of_tag(tag_of(node))
        if stored:
            self._fill_view(kind.view(array), node[stored.tag], node, path)
        else:
            self.plan.misfit(path, "is a tensor here, and not in the checkpoint")

    def _fill_view(self, view: View, name: str, node: Node, path: str) -> None:
        plan, blocks = self.plan, self.plan.blocks
        if view.form.packed != node.get("dtype"):
            plan.misfit(path, f"is {view.array.dtype} here, and of another type in the checkpoint")
            return
        if not view.is_writable:
            plan.misfit(path, "is read-only, or several of its elements share memory")
            return
        index = len(blocks.names)
        tied = self._by_address.setdefault(view.address, index)
        if tied != index and view.form.size and view.is_same(blocks.views[tied]):
            if blocks.names[tied] == name:
                return
            plan.must_match.append((tied, index))
        plan.read(name, view, path, plan.live)

    def make(self, node: Node, path: str, like: Value = None, parameter: Array = None) -> Value:
        try:
            tag = tag_of(node)
            if tag and (kind := kind_of_tag(tag)):
                return self._make_array(kind, node, path, like, parameter)
            if tag == "$pickle":
                return self._unpickle(node[tag])
            stored = children_of(node)
            if stored is None:
                return values.decode_scalar(node)
            likes = dict(values.items_of(like) or ())
            items = {
                key: self.make(child, child_path(path, key), likes.get(key), parameter)
                for key, child in stored.items()
            }
            return values.decode_container(node, items)
        except Unsupported as what:
            self.plan.misfit(path, f"is {what}")
            return None

    def _unpickle(self, text: str) -> Value:
        if not self._allow_pickle:
            raise Unsupported("pickled; pass allow_pickle=True if you trust the checkpoint")
        return pickle.loads(base64.b64decode(text))

    def _make_array(self, kind: ArrayKind, node: Node, path: str, like: Value, parameter: Array) -> Array:
        name = node[kind.tag]
        if (kind.tag, name) in self._made:
            return self._made[kind.tag, name]  # tied, as it was
        stored = self._candidate.catalog().get(name)
        if stored is None:
            raise Unsupported(f"stored as {name!r}, which no rank has written")
        dtype = node.get("dtype") or LIBRARY_NAMES[stored.dtype]
        shape = stored.shape[:-1] if "dtype" in node else stored.shape
        # An optimizer's moments lie as their parameter does. Its counters do not.
        if parameter is not None and (
            (shape and shape == tuple(parameter.shape)) or isinstance(kind, DistributedKind)
        ):
            like = parameter
        array = self._made[kind.tag, name] = arrays.empty(kind, dtype, shape, like)
        self.plan.read(name, arrays.view(array), path, self.plan.new)
        return array

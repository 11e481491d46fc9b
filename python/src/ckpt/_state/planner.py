"""The walk of a load: it matches a state with a stored document, and plans the changes."""

import functools
import sys
from collections.abc import Iterator

from .._arrays import registry as arrays
from .._arrays.array_kind import ArrayKind, DistributedKind
from .._arrays.registry import array_kind, kind_of_tag
from .._arrays.torch import is_lazy, is_meta
from .._arrays.view import LIBRARY_NAMES, Array, Shape, Unsupported, View
from .._arrays.windows import Window, is_float, is_grown
from .._engine.load import Candidate, Stored
from .._types import Ranks
from . import composites, containers, references, registry, values
from .bending.options import Bend
from .bending.paths import leaves_of
from .changes import Aspect, Changes
from .drafts import Drafts
from .jax import filling, nesting
from .object_kind import Replacement, Surveyed
from .plan import Plan
from .registry import live_parts, object_kind
from .replicated import Replicated
from .sharing import SharedContainers
from .values import Node, Value, child_path, children_of, tag_of


class Planner:
    """The Filling that kinds are handed. It changes nothing itself, and reads no tensor.

    Unless it is for a trainer, it gives an object's state as plain values where there is no object to fill.
    Without drafts, it gives NumPy arrays for immutable ones.
    """

    def __init__(
        self,
        candidate: Candidate,
        document: Node,
        ranks: Ranks,
        survey: Surveyed,
        *,
        live_changes: Changes | None = None,
        is_for_trainer: bool = False,
        bend: Bend | None = None,
        drafts: Drafts | None = None,
    ) -> None:
        self._drafts = drafts
        self.bend = bend or Bend()
        self.plan = Plan(self.bend.strict)
        self.ranks, self.saved_world_size = ranks, candidate.world_size
        self.document, self.survey = document, survey
        self.stored_changes: Changes = document.get("changed", {})
        self.live_changes = live_changes or {}
        self.extras_read: list[str] = []
        self._candidate, self.is_for_trainer = candidate, is_for_trainer
        self._objects: dict[str, str] = document.get("objects", {})
        self._reformed = self.stored_changes.get("form", {}) | self.live_changes.get("form", {})
        self._object_path: str | None = None  # of the one that is being filled
        self._by_address: dict[int, tuple[int, View]] = {}
        self._made: dict[tuple[str, str], Array] = {}
        self._filled: dict[str, Array] = {}  # the containers' own arrays, by stored name
        self._kept = self.stored_changes.get("kept", {}) | self.live_changes.get("kept", {})
        self._shared = SharedContainers(self)

    def fill_state(self, state: Value, stored: dict[Value, Node]) -> None:
        """Plans for the keys that stored has. The state loses others that training added or removed."""
        dropped = [key for key in state if key not in stored and self.has_changed("late_key", str(key))]
        for key in state:
            if key not in stored and key not in dropped:
                advice = "; to add it, load the other keys with saver.load, and save them all once"
                self.plan.note_missing(str(key), advice if self.is_for_trainer else "")
        new_items = containers.fill_items(self, dict(state), stored, "")

        def change() -> None:
            for key in dropped:
                del state[key]
            for key, item in new_items().items():
                if key not in state or state[key] is not item:
                    state[key] = item

        self.plan.last.append(change)

    def document_of(self, rank: int) -> Node:
        return self._candidate.values(rank)

    def live_parts(self, value: Value) -> Iterator[Value]:
        return live_parts(value)

    def extra(self, path: str) -> Node:
        node = self.document.get("extras", {}).get(path)
        if node is not None:
            self.extras_read.append(path)
        return node

    def has_changed(self, aspect: Aspect, path: str) -> bool:
        return path in self.stored_changes.get(aspect, ()) or path in self.live_changes.get(aspect, ())

    def is_provisional(self) -> bool:
        return bool(self._drafts and self._drafts.is_due)

    def held_object(self, path: str) -> bool:
        return path in self._objects

    def fits(self, array: Array, node: Node, *, any_type: bool = False) -> bool:
        kind = kind_of_tag(tag_of(node))
        if kind is None or not arrays.is_array(array) or is_lazy(array) or is_meta(array):
            return False
        stored, form = self._stored(node[kind.tag]), arrays.view(array).form
        is_same_type = any_type or (stored.dtype, node.get("dtype")) == (form.dtype, form.packed)
        return is_same_type and stored.shape == form.whole_shape

    def converts(self, array: Array, node: Node) -> bool:
        if not self.bend.changes_tensors or not arrays.is_array(array) or is_lazy(array) or is_meta(array):
            return False
        stored = self.stored(node)
        return (
            stored is not None and "dtype" not in node and self.bend.converts(stored, arrays.view(array).form)
        )

    def stored(self, node: Node) -> Stored | None:
        kind = kind_of_tag(tag_of(node))
        return self._stored(node[kind.tag]) if kind else None

    def stored_at(self, path: str) -> Stored | None:
        return self.stored(self._leaves.get(path))

    @functools.cached_property
    def _leaves(self) -> dict[str, Node]:
        return {**self.document.get("extras", {}), **dict(leaves_of(self.document))}

    def fill(self, value: Value, node: Node, path: str) -> Replacement | None:
        if path in self._shared and not isinstance(value, Replicated):
            shared = self._shared.load(node, path, self._fill_alone, self.make_anew)
            return None if shared is value else lambda: shared
        return self._fill_alone(value, node, path)

    def _fill_alone(self, value: Value, node: Node, path: str) -> Replacement | None:
        if node is nesting.AS_IT_IS:
            return None
        if self.survey.has_immutable or self.survey.objects.get(path) is value:
            node = nesting.nested_as(value, node)
        try:
            if replacement := filling.fill_copy(self, value, node, path):
                return replacement
            if path in self._kept and not arrays.is_immutable(value) and not isinstance(value, Replicated):
                new = self.make_anew(node, path, value if arrays.is_array(value) else None)
                return lambda: new
            if path in self._reformed and not self._can_fill(value, node, path):
                return self._replace(value, node, path)
            if self._drafts and (replacement := filling.fill_array(self, self._drafts, value, node, path)):
                return replacement
            library = array_kind(type(value))
            if library and type(node) is dict and library.tag in node:  # by far the most common
                view = library.view(value)
                if not view.is_writable and self.fits(value, node):
                    return self._replace(value, node, path)
                self._fill_view(view, node[library.tag], node, path)
                if self._object_path is None:
                    self._filled[node[library.tag]] = value
            elif library and tag_of(node) != "$pickle":
                self._fill_from_other_kind(library, value, node, path)
            elif kind := object_kind(type(value)):
                outer = self._object_path
                self._object_path = outer if kind.is_container else path
                try:
                    return kind.fill(self, value, node, path)
                finally:
                    self._object_path = outer
            else:
                return containers.replace(self, value, node, path)
        except Unsupported as what:
            self.plan.misfit(path, f"is {what}")
        return None

    def _can_fill(self, value: Value, node: Node, path: str) -> bool:
        """Is for a place where training has put another sort of value."""
        if arrays.is_array(value):
            # An array that training has put into a container may be a view of its data.
            is_weight = getattr(value, "requires_grad", False)
            is_new = self.live_changes.get("form", {}).get(path) and not is_weight
            # What training has grown, such as a replay buffer, is not cut back.
            converts = self.converts(value, node) and (is_weight or self.fits(value, node, any_type=True))
            return not is_new and (converts or self.fits(value, node))
        kind = object_kind(type(value))
        return kind is None or kind.is_container or self.held_object(path)

    def _replace(self, value: Value, node: Node, path: str) -> Replacement:
        library = array_kind(type(value))
        new = self.make(node, path, value if library else None)
        if library and array_kind(type(new)) is library:
            return functools.partial(library.replace, value, new)
        return lambda: new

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
        index, part = len(blocks.names), view
        if self.bend.changes_tensors and self.bend.converts(stored := self._stored(name), view.form):
            part = Window(view, stored.dtype, stored.shape)
        if part is view or not is_grown(view.form.whole_shape, part.form.whole_shape):
            plan.filled.append(view.array)
        tied, first = self._by_address.setdefault(view.address, (index, view))
        if tied != index and view.is_tied_to(first):
            if blocks.names[tied] == name:
                return
            plan.must_match.append((tied, index))
        plan.read(name, part, path, plan.live)

    def make(
        self, node: Node, path: str, like: Value = None, parameter: Array = None, *, reuse: bool = False
    ) -> Value:
        if path in self._shared:
            return self._shared.load(node, path, self._fill_alone, self.make_anew)
        return self.make_anew(node, path, like, parameter, reuse)

    def make_anew(
        self, node: Node, path: str, like: Value = None, parameter: Array = None, reuse: bool = False
    ) -> Value:
        try:
            if path in self._objects and self._fill_object(node, path, like):
                return like
            tag = tag_of(node)
            if tag and (
                made := filling.make_pytree(self, node, path, like, is_for_trainer=self.is_for_trainer)
            ):
                return made()
            if tag and (library := kind_of_tag(tag)):
                if self._drafts and (made := filling.make_array(self, self._drafts, node, path, like)):
                    return made()
                if reuse and self.fits(like, node):
                    self.fill(like, node, path)
                    return like
                return self._make_array(library, node, path, like, parameter)
            if values.class_of(node) is None:
                return self._make_other(tag, node, path, like, parameter) if tag else node
            flat = values.decode_flat(node)
            if flat is not None and next(live_parts(like), None) is None:
                return flat
            likes = dict(values.items_of(like) or ())
            items = {
                key: self.make(child, child_path(path, key), likes.get(key), parameter, reuse=reuse)
                for key, child in (children_of(node) or {}).items()
            }
            if self._object_path and not self.bend.strict and values.is_mapping(node) and parameter is None:
                self._keep_new_arrays(items, like, path)
            return values.decode_container(node, items)
        except Unsupported as what:
            self.plan.misfit(path, f"is {what}")
            return None

    def _keep_new_arrays(self, items: dict[Value, Value], like: Value, path: str) -> None:
        """An object may have one for each parameter, as a moving average does."""
        for key, array in like.items() if isinstance(like, dict) else ():
            if key not in items and arrays.is_array(array) and not is_meta(array):
                items[key] = array
                self.plan.note_missing(child_path(path, key))

    def _fill_object(self, node: Node, path: str, like: Value) -> bool:
        """Reports whether like is the object that was saved there, and will be filled."""
        kind = object_kind(type(like))
        if kind and not kind.is_container:
            self.fill(like, node, path)
            return True
        if self.is_for_trainer and path != self._object_path:
            raise Unsupported(
                f"a {self._objects[path]} in the checkpoint, and a load cannot make one; "
                "make it before the load, also if training needs it only later"
            )
        return False

    def _make_other(self, tag: str, node: Node, path: str, like: Value, parameter: Array) -> Value:
        if tag == "$record" and not self.is_for_trainer and _is_optax_missing(node):
            return self.make_anew({"$dict": node[tag]}, path)
        if kind := registry.kind_of_tag(tag):
            return kind.make(self, node, path, like, parameter)
        if tag == composites.SPARSE:
            return composites.make_sparse(self, node, path)
        if tag == "$pickle":
            if not self._candidate.allow_pickle:
                raise Unsupported("pickled; pass allow_pickle=True if you trust the checkpoint")
            # An object's own load_state_dict decides what becomes of the values in its state.
            value, fill = references.decode_pickle(node, self.survey, None if self._object_path else like)
            self.plan.last += [fill] if fill else []
            return value
        if tag in ("$code", "$elsewhere", "$lazy"):
            here = references.name_of_code(like) if tag == "$code" else type(like).__qualname__
            if self.is_for_trainer and tag != "$lazy" and here != node[tag]:
                raise Unsupported(f"{node[tag]} in the checkpoint, and not here; set it before the load")
            return like
        return values.decode_scalar(node)

    def _stored(self, name: str) -> Stored:
        stored = self._candidate.catalog().get(values.valid_text(name))
        if stored is None:
            raise Unsupported(f"stored as {name!r}, which no rank has written")
        return stored

    def _make_array(self, kind: ArrayKind, node: Node, path: str, like: Value, parameter: Array) -> Array:
        name = node[kind.tag]
        if (kind.tag, name) in self._made:
            return self._made[kind.tag, name]  # tied, as it was
        if (
            name in self._filled
            and self._object_path is None
            and array_kind(type(self._filled[name])) is kind
        ):
            return self._filled[
                name
            ]  # the same, but not for an object, which would see it before it is filled
        stored, like = self._stored(name), None if is_meta(like) and parameter is not None else like
        if parameter is None and (wanted := self._as_object_has_it(stored, node, like)):
            return self.make_bent(node, path, wanted, like, like)
        dtype = node.get("dtype") or LIBRARY_NAMES[stored.dtype]
        shape = stored.shape[:-1] if "dtype" in node else stored.shape
        # An optimizer's moments lie as their parameter does. Its counters do not.
        has_shape = parameter is not None and not is_lazy(parameter)
        if has_shape and ((shape and shape == tuple(parameter.shape)) or isinstance(kind, DistributedKind)):
            like = parameter
        if not arrays.is_array(like) and "device" in node:
            like = self._on_device.get(node["device"], next(iter(self._on_device.values()), None))
        array = self._made[kind.tag, name] = arrays.empty(kind, dtype, shape, like)
        self.plan.read(name, arrays.view(array), path, self.plan.new)
        return array

    def _as_object_has_it(self, stored: Stored, node: Node, like: Value) -> Stored | None:
        """Returns the type and shape for an array in an object's state, if the load is to change them.

        It is resized only as some weight is. Any other shape may well be the object's own doing.
        """
        if not (self.bend.changes_tensors and self._object_path and arrays.is_array(like)) or "dtype" in node:
            return None
        form = arrays.view(like).form
        casts = self.bend.cast and is_float(stored.dtype) and is_float(form.dtype) and not form.packed
        resizes = self.bend.resize and (stored.shape, form.whole_shape) in self._changes_of_shape
        wanted = Stored(form.dtype if casts else stored.dtype, form.whole_shape if resizes else stored.shape)
        return None if wanted == stored else wanted

    @functools.cached_property
    def _changes_of_shape(self) -> set[tuple[Shape, Shape]]:
        pairs = ((self.stored_at(path), array) for path, array in self.survey.arrays.items())
        shapes = {
            (stored.shape, tuple(array.shape)) for stored, array in pairs if stored and not is_lazy(array)
        }
        return {(old, new) for old, new in shapes if len(old) == len(new)}

    def make_bent(self, node: Node, path: str, wanted: Stored, like: Array, rest: Array | float) -> Array:
        kind, name = arrays.kind_of(like), node[tag_of(node)]
        stored, array = self._stored(name), kind.empty(LIBRARY_NAMES[wanted.dtype], wanted.shape, like)
        if is_grown(wanted.shape, stored.shape):
            self.plan.first.append(functools.partial(kind.assign, array, rest))
        self.plan.read(name, Window(arrays.view(array), stored.dtype, stored.shape), path, self.plan.new)
        return array

    @functools.cached_property
    def _on_device(self) -> dict[str, Array]:
        """One of the state's arrays for each GPU that it uses."""
        found: dict[str, Array] = {}
        for array in self.survey.arrays.values():
            kind = array_kind(type(array))
            if kind is None or isinstance(kind, DistributedKind) or is_lazy(array):
                continue
            if (device := kind.footprint(array)[1]) is not None:
                found.setdefault(str(device), array)
        return found


def _is_optax_missing(record: Node) -> bool:
    """A reader without it gets an optimizer's state as dicts."""
    return bool(record["class"][0].startswith("optax.") and "optax" not in sys.modules)

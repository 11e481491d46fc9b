"""Matches a state with a stored document, and plans the changes that a load makes to it."""

import base64
import copy
import functools
import importlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field

from .._arrays import dtensor as _dtensor
from .._arrays import view as _arrays
from .._arrays.blocks import Blocks
from .._arrays.view import Array, Unsupported, View, is_array, is_numpy, is_torch
from .._engine import collector as _collector
from .._engine.load import Candidate
from . import objects as _objects
from . import values as _values
from .encode import child_path
from .objects import Accessors, Replicated
from .values import Node, Value, children_of, tag_of


@dataclass
class Call:
    """Hands an object its stored state. It may fail, so it comes with what undoes it."""

    path: str
    load: Callable[[Value], object]
    state: Value
    remember: Callable[[], Value]


@dataclass
class Plan:
    blocks: Blocks = field(default_factory=Blocks)
    paths: list[str] = field(default_factory=list)  # of the blocks
    # Indexes of the blocks that fill the state's own arrays, and of those made for it.
    live: list[int] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    # Pairs of blocks whose arrays are tied here, and were saved apart.
    must_match: list[tuple[int, int]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # These run after the live arrays are filled.
    last: list[Callable[[], object]] = field(default_factory=list)
    replicated_paths: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)


class Planner:
    """Changes nothing itself, and reads no tensor."""

    def __init__(self, candidate: Candidate, document: Node, *, allow_pickle: bool) -> None:
        self.plan = Plan()
        self._candidate = candidate
        self._optimizers = document["optimizers"]
        self._allow_pickle = allow_pickle
        self._plain_tensor = _arrays.plain_tensor_type()
        self._by_address: dict[int, int] = {}
        self._made: dict[tuple[str, str], Array] = {}

    @_collector.paused()
    def fill_state(self, state: Value, stored: dict[Value, Node]) -> None:
        """Plans for the keys that the state has. The checkpoint may have more."""
        self._fill_items(state, dict(state), {key: stored[key] for key in state if key in stored}, "")

    def _misfit(self, path: str, problem: str) -> None:
        self.plan.misfits.append(f"{path} {problem}")

    def _fill(self, value: Value, node: Node, path: str) -> Value:
        """Returns what is to stand in value's place, which is value if it is filled in place."""
        try:
            if type(value) is self._plain_tensor and type(node) is dict and "$tensor" in node:
                self._fill_view(_arrays.view(value), node["$tensor"], node, path)  # by far the most common
            elif is_array(value) and tag_of(node) != "$pickle":
                self._fill_array(value, node, path)
            elif isinstance(value, Replicated):
                self.plan.replicated_paths.append(path)
                new = self._fill(value.value, node, path)
                self.plan.last.append(functools.partial(setattr, value, "value", new))
            elif _objects.is_module(value):
                self._fill_module(_objects.unwrap(value), node, path)
            elif _objects.is_optimizer(value):
                self._fill_optimizer(value, node, path)
            elif _values.items_of(value) is not None and any(map(_loads_in_place, _objects.leaves(value))):
                return self._fill_container(value, node, path)
            else:
                return self._fill_other(value, node, path)
        except Unsupported as what:
            self._misfit(path, f"is {what}")
        return value

    def _fill_other(self, value: Value, node: Node, path: str) -> Value:
        accessors = _objects.accessors_of(value)
        if accessors:
            self._fill_object(accessors, node, path)
            return value
        new = self.make(node, path, value)
        # Other references to a list or dict, such as a history of losses, see the change.
        if type(new) is type(value) and isinstance(value, list | dict | set):
            self.plan.last.append(functools.partial(_replace_contents, value, new))
            return value
        return new

    def _fill_container(self, value: Value, node: Node, path: str) -> Value:
        stored = children_of(node)
        if stored is None or _values.is_mapping(node) != isinstance(value, dict):
            self._misfit(path, f"is a {type(value).__name__} here, and not in the checkpoint")
            return value
        items = dict(_values.items_of(value) or ())
        if isinstance(value, tuple | set | frozenset):
            new = dict(items)
            self._fill_items(new, items, stored, path, at_once=True)
            return value if all(new[i] is items[i] for i in items) else type(value)(new.values())
        self._fill_items(value, items, stored, path)
        return value

    def _fill_items(
        self,
        into: Value,
        items: dict[Value, Value],
        stored: dict[Value, Node],
        path: str,
        at_once: bool = False,
    ) -> None:
        self._check_keys(items, stored, path)
        for key, item in items.items():
            new = self._fill(item, stored[key], child_path(path, key)) if key in stored else item
            if new is not item and at_once:
                into[key] = new
            elif new is not item:
                self.plan.last.append(functools.partial(into.__setitem__, key, new))

    def _check_keys(self, items: dict[Value, Value], stored: dict[Value, Node], path: str) -> None:
        if items.keys() == stored.keys():
            return
        for key in (*items, *stored):
            if key not in stored:
                self._misfit(child_path(path, key), "is not in the checkpoint")
            elif key not in items:
                self._misfit(child_path(path, key), "is in the checkpoint, and not in the state")

    def _fill_array(self, array: Array, node: Node, path: str) -> None:
        tag = tag_of(node)
        if tag not in _values.TENSOR_TAGS:
            self._misfit(path, "is a tensor here, and not in the checkpoint")
            return
        self._fill_view(_view(array), node[tag], node, path)

    def _fill_view(self, view: View, name: str, node: Node, path: str) -> None:
        blocks = self.plan.blocks
        if view.form.packed != node.get("dtype"):
            self._misfit(path, f"is {view.array.dtype} here, and of another type in the checkpoint")
            return
        if not _is_writable(view):
            self._misfit(path, "is read-only, or several of its elements share memory")
            return
        index = len(blocks.names)
        tied = self._by_address.setdefault(view.address, index)
        if tied != index and view.form.size and view.is_same(blocks.views[tied]):
            if blocks.names[tied] == name:
                return
            self.plan.must_match.append((tied, index))
        self._read(name, view, path, self.plan.live)

    def _read(self, name: str, view: View, path: str, group: list[int]) -> None:
        group.append(len(self.plan.paths))
        self.plan.paths.append(path)
        self.plan.blocks.add(name, view)

    def _fill_module(self, module: Value, node: Node, path: str) -> None:
        if not _values.is_mapping(node):
            self._misfit(path, "is a module here, and not in the checkpoint")
            return
        stored, current = children_of(node) or {}, module.state_dict()
        new = copy.copy(current)  # with its _metadata
        self._check_keys(current, stored, path)
        for key in (key for key in current if key in stored):
            if is_torch(current[key]) and not key.endswith("_extra_state"):
                new[key] = self._fill(current[key], stored[key], child_path(path, key))
            else:
                new[key] = self.make(stored[key], child_path(path, key), current[key])
        extras = [key for key in current if new[key] is not current[key]]
        if extras:
            # The weights are still the old ones in this call, which finds out whether
            # the module takes the rest.
            remember = functools.partial(_with_copies_of, current, extras)
            self.plan.calls.append(Call(path, module.load_state_dict, new, remember))
        # Mostly this copies tensors onto themselves, which is free. It runs the module's hooks.
        self.plan.last.append(functools.partial(module.load_state_dict, new))

    def _fill_object(self, accessors: Accessors, node: Node, path: str) -> None:
        current = accessors.get()
        state = self.make(node, path, current)
        self.plan.calls.append(Call(path, accessors.set, state, functools.partial(_copy_state, current)))

    def _fill_optimizer(self, optimizer: Value, node: Node, path: str) -> None:
        stored = children_of(node) or {}
        if "state" not in stored or "param_groups" not in stored:
            self._misfit(path, "is an optimizer here, and not in the checkpoint")
            return
        parameters = _objects.parameters_of(optimizer)
        self._check_optimizer(optimizer, stored["param_groups"], path)
        state = {
            key: self.make(item, child_path(path, key)) for key, item in stored.items() if key != "state"
        }
        state["state"] = {}
        for index, entry in (children_of(stored["state"]) or {}).items():
            parameter = parameters[index] if type(index) is int and index < len(parameters) else None
            state["state"][index] = self.make(entry, f"{path}.state.{index}", parameter=parameter)
        load = functools.partial(_load_optimizer, optimizer)
        self.plan.calls.append(Call(path, load, state, optimizer.state_dict))

    def _check_optimizer(self, optimizer: Value, groups: Node, path: str) -> None:
        """An optimizer would take another's state without a word, and fail at its next step."""
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        stored_sizes = [len((children_of(group) or {})["params"]) for group in groups]
        if sizes != stored_sizes:
            self._misfit(
                path, f"has groups of {sizes} parameters here, and of {stored_sizes} in the checkpoint"
            )
            return
        facts = self._optimizers.get(path)
        if facts is None:  # saved as a plain state_dict
            return
        if facts["class"] != type(optimizer).__name__:
            self._misfit(path, f"is {type(optimizer).__name__} here, and {facts['class']} in the checkpoint")
        for i, (parameter, shape) in enumerate(
            zip(_objects.parameters_of(optimizer), facts["shapes"], strict=True)
        ):
            if list(parameter.shape) != shape:
                self._misfit(
                    path, f"has {list(parameter.shape)} as parameter {i} here, and {shape} in the checkpoint"
                )

    def make(self, node: Node, path: str, like: Value = None, parameter: Array = None) -> Value:
        """Returns a new value. Its tensors are still empty.

        They are placed as those at the same paths in like are, or as parameter is.
        """
        try:
            tag = tag_of(node)
            if tag in _values.TENSOR_TAGS:
                return self._make_array(node, path, like, parameter)
            if tag == "$pickle":
                return self._unpickle(node[tag])
            stored = children_of(node)
            if stored is None:
                return _values.decode_scalar(node)
            likes = dict(_values.items_of(like) or ())
            items = {
                key: self.make(child, child_path(path, key), likes.get(key), parameter)
                for key, child in stored.items()
            }
            return _values.decode_container(node, items)
        except Unsupported as what:
            self._misfit(path, f"is {what}")
            return None

    def _unpickle(self, text: str) -> Value:
        if not self._allow_pickle:
            raise Unsupported("pickled; pass allow_pickle=True if you trust the checkpoint")
        return pickle.loads(base64.b64decode(text))

    def _make_array(self, node: Node, path: str, like: Value, parameter: Array) -> Array:
        tag = next(iter(node))
        name = node[tag]
        if (tag, name) in self._made:
            return self._made[tag, name]  # tied, as it was
        stored = self._candidate.catalog().get(name)
        if stored is None:
            raise Unsupported(f"stored as {name!r}, which no rank has written")
        dtype = node.get("dtype") or _arrays.LIBRARY_NAMES[stored.dtype]
        shape = stored.shape[:-1] if "dtype" in node else stored.shape
        if tag == "$array":
            array = importlib.import_module("numpy").empty(shape, _arrays.numpy_dtype(dtype))
        else:
            # An optimizer's moments lie as their parameter does. Its counters do not.
            if is_torch(parameter) and (tag == "$dtensor" or (shape and shape == tuple(parameter.shape))):
                like = parameter
            array = _empty_tensor(_arrays.torch_dtype(dtype), shape, like)
        self._read(name, _view(array), path, self.plan.new)
        self._made[tag, name] = array
        return array


def _empty_tensor(dtype: _arrays.DType, shape: _arrays.Shape, like: Value) -> Array:
    torch = importlib.import_module("torch")
    if _dtensor.is_dtensor(like):
        return _dtensor.empty_like(like, dtype, shape)
    if is_torch(like) and tuple(like.shape) == shape and like.layout is torch.strided:
        return torch.empty_like(like, dtype=dtype)  # fused optimizers need the parameter's strides
    return torch.empty(shape, dtype=dtype, device=like.device if is_torch(like) else "cpu")


def _view(array: Array) -> View:
    return _dtensor.view_local(array) if _dtensor.is_dtensor(array) else _arrays.view(array)


def _is_writable(view: View) -> bool:
    array = view.array
    if is_numpy(array):
        return bool(array.flags.writeable)
    return view.is_flat or all(
        step or length < 2 for step, length in zip(array.stride(), array.shape, strict=True)
    )


def _loads_in_place(value: Value) -> bool:
    return is_array(value) or _objects.accessors_of(value) is not None


def _replace_contents(container: Value, new: Value) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(new)
    else:
        container.update(new)


def _copy_state(state: Value) -> Value:
    """Like deepcopy, which refuses tensors that are not leaves of the graph."""
    detached = {id(leaf): leaf.detach().clone() for leaf in _objects.leaves(state) if is_torch(leaf)}
    return copy.deepcopy(state, detached)


def _with_copies_of(state: Value, keys: list[str]) -> Value:
    before = copy.copy(state)
    before.update({key: _copy_state(state[key]) for key in keys})
    return before


def _load_optimizer(optimizer: Value, state: Value) -> None:
    optimizer.load_state_dict(state)
    # That call casts the state to each parameter's type, which would round float32
    # moments of bfloat16 weights.
    for index, parameter in enumerate(_objects.parameters_of(optimizer)):
        loaded = optimizer.state.get(parameter, {})
        for key, stored in state["state"].get(index, {}).items():
            if is_torch(stored) and is_torch(loaded.get(key)) and loaded[key].dtype != stored.dtype:
                loaded[key] = stored.to(loaded[key].device)

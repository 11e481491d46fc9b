"""The load of one module."""

import copy
import functools
import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass

from .._arrays.dtensor import is_dtensor
from .._arrays.lookup import derives_from
from .._arrays.registry import can_be_weight, view
from .._arrays.torch import is_lazy
from .._arrays.view import Array
from .object_kind import Filling
from .plan import Call
from .stateful import set_aside
from .values import Node, Value, child_path, tag_of
from .wrappers import CHECKPOINTED, plain_name


@dataclass(eq=False)
class _Slot:
    """Where a module keeps a parameter or a buffer, or would keep it."""

    owner: Value
    attribute: str

    @property
    def table(self) -> Value:
        # private: only these hold the very objects, and those that are None
        owner = self.owner
        return owner._parameters if self.attribute in owner._parameters else owner._buffers

    @property
    def is_registered(self) -> bool:
        return self.attribute in self.table

    def get(self) -> Array | None:
        return self.table[self.attribute] if self.is_registered else None

    def put(self, tensor: Array | None) -> None:
        """A parameter stays the same object, since optimizers refer to it."""
        old = self.get()
        if isinstance(old, sys.modules["torch"].nn.Parameter) and tensor is not None:
            old.grad, old.data = None, tensor.data
        else:
            self.table[self.attribute] = tensor


class _Before:
    """A slot as it was, to undo what load_state_dict cannot: a change of shape."""

    def __init__(self, slot: _Slot) -> None:
        self._slot, self._was_registered, self._tensor = slot, slot.is_registered, slot.get()
        self._class = type(self._tensor)
        self._data = None if self._tensor is None else self._tensor.data
        if self._data is not None and not is_lazy(self._tensor):
            self._data = self._data.clone()

    def keep_parameter(self) -> None:
        """Takes the values of a parameter that a hook has put in the place of the optimizer's."""
        new = self._slot.get()
        if new is not self._tensor and isinstance(self._tensor, sys.modules["torch"].nn.Parameter):
            self._slot.table[self._slot.attribute] = self._tensor
            self._slot.put(new)

    def restore(self) -> None:
        if self._tensor is not None:
            self._tensor.data, self._tensor.__class__ = self._data, self._class
        if self._was_registered:
            self._slot.table[self._slot.attribute] = self._tensor
        else:
            self._slot.table.pop(self._slot.attribute, None)


class ModuleLoad:
    """Fills the tensors that fit in place, and leaves the rest to the module's own load_state_dict."""

    def __init__(self, walk: Filling, module: Value, path: str) -> None:
        self._walk, self._module, self._path = walk, module, path
        self._current = module.state_dict()
        self._new = copy.copy(self._current)  # with its _metadata
        # By plain name: each submodule, and what its keys start with.
        self._owners: dict[str, tuple[Value, str]] = {}
        self._load_in_their_own_way: set[str] = set()
        for name, part in module.named_modules(remove_duplicate=False):
            prefix = "".join(f"{word}." for word in name.split(".") if word not in ("", CHECKPOINTED))
            self._owners[plain_name(name)] = part, prefix
            if _loads_in_its_own_way(part):
                self._load_in_their_own_way.add(plain_name(name))

        self._handed: list[str] = []  # keys whose new values only load_state_dict can put in place
        self._reshaped: list[_Slot] = []  # the slots whose shape that may change
        self._assigned: list[tuple[_Slot, Array | None]] = []  # those that it would refuse to change
        self._unwritable: dict[str, Array] = {}
        self._before: list[_Before] = []
        self._stored_ids: set[int] | None = None

    def plan(self, nodes: dict[str, Node]) -> None:
        stored = {plain_name(str(name)): node for name, node in nodes.items()}
        keys = {plain_name(key): key for key in self._current}
        for name, key in keys.items():
            if name in stored:
                self._plan_shared(name, key, stored[name])
            else:
                self._plan_missing(name, key, stored)
        for name in (name for name in stored if name not in keys):
            self._plan_unexpected(name, stored[name])

        if keys and not self._walk.bend.strict and not self._handed and keys.keys().isdisjoint(stored):
            here, there = next(iter(keys)), next(iter(stored), "none")
            problem = f"would get nothing: it has keys such as {here}, and the checkpoint such as {there}"
            self._walk.plan.misfit(self._path, problem, "rename")
        self._walk.plan.filled += [self._current[key] for key in self._handed if key in self._current]
        self._walk.plan.filled += [slot.get() for slot, _ in self._assigned]

        if self._handed or self._assigned or self._unwritable:
            # The weights are still the old ones in this call, which finds out whether
            # the module takes the rest.
            self._walk.plan.calls.append(Call(self._path, self._try, self._new, self._remember, self._undo))
        # Mostly this copies tensors onto themselves, which is free. It runs the module's hooks.
        self._walk.plan.last.append(functools.partial(self._load, self._new))

    def _plan_shared(self, name: str, key: str, node: Node) -> None:
        walk, current, path = self._walk, self._current[key], child_path(self._path, name)
        is_weight = can_be_weight(current) or hasattr(current, "__tensor_flatten__")
        if not is_weight or key.endswith("_extra_state") or tag_of(node) in ("$pickle", "$sparse"):
            self._hand(key, node, path)
            return
        slot = self._slot(name)
        if slot is None or not slot.is_registered:
            if self._is_copy(key):
                self._hand(key, node, path)
            else:
                walk.fill(current, node, path)
        elif tag_of(node) == "$lazy":
            if not is_lazy(current):
                walk.plan.misfit(path, "is initialized here, and not yet in the checkpoint")
        elif walk.converts(current, node) and not self._has_own_shape(slot, current, node, path):
            walk.fill(current, node, path)
        elif is_lazy(current) or (self._has_own_way(name) and self._is_other_shape(current, node)):
            self._hand(key, node, path)
            self._reshaped.append(slot)
            walk.plan.options_if_refused[self._path].update(() if is_lazy(current) else ["resize"])
        elif self._has_changed(path) and not walk.fits(current, node):
            self._new[key] = walk.make(node, path, current)
            self._assigned.append((slot, self._new[key]))
        elif can_be_weight(current) and not current.is_contiguous() and not view(current).is_writable:
            self._unwritable[key] = walk.make(node, path, current)
            del self._new[key]
        else:
            walk.fill(current, node, path)

    def _plan_missing(self, name: str, key: str, stored: Collection[str]) -> None:
        path, slot = child_path(self._path, name), self._slot(name)
        if slot and self._walk.has_changed("buffer", path):
            self._assigned.append((slot, None))
            del self._new[key]
        elif not (slot and self._is_tied(slot, stored)):
            self._walk.plan.note_missing(path)

    def _is_tied(self, slot: _Slot, stored: Collection[str]) -> bool:
        """Reports whether the tensor is filled under another name."""
        if self._stored_ids is None:
            self._stored_ids = {id(other.get()) for other in map(self._slot, stored) if other}
        return slot.get() is not None and id(slot.get()) in self._stored_ids

    def _plan_unexpected(self, name: str, node: Node) -> None:
        walk, path, slot = self._walk, child_path(self._path, name), self._slot(name)
        prefix, _, attribute = name.rpartition(".")
        key = self._owners[prefix][1] + attribute if slot else name
        if self._has_own_way(name) and not (slot and slot.is_registered):
            self._hand(key, node, path)
            self._reshaped += [slot] if slot else []
            walk.plan.options_if_refused[self._path].add("strict")
        elif slot and walk.has_changed("buffer", path):
            self._new[key] = walk.make(node, path)
            self._assigned.append((slot, self._new[key]))
        elif self._has_changed(path):
            walk.plan.note_unexpected(path, "was added during training; add it before the load too")
        else:
            walk.plan.note_unexpected(path)

    def _hand(self, key: str, node: Node, path: str) -> None:
        like = self._current.get(key)
        self._new[key] = self._walk.make(node, path, None if is_lazy(like) else like)
        self._handed.append(key)

    def _slot(self, name: str) -> _Slot | None:
        prefix, _, attribute = name.rpartition(".")
        return _Slot(self._owners[prefix][0], attribute) if prefix in self._owners else None

    def _has_own_way(self, name: str) -> bool:
        while name and self._load_in_their_own_way:
            name = name.rpartition(".")[0]
            if name in self._load_in_their_own_way:
                return True
        return False

    def _has_changed(self, path: str) -> bool:
        return self._walk.has_changed("parameter", path) or self._walk.has_changed("buffer", path)

    def _has_own_shape(self, slot: _Slot, current: Array, node: Node, path: str) -> bool:
        """Reports whether it is a buffer that grows by itself, as an observer's does."""
        if slot.attribute in slot.owner._parameters or self._walk.fits(current, node, any_type=True):
            return False
        is_custom = not type(slot.owner)._load_from_state_dict.__module__.startswith("torch.nn.")
        return is_custom or self._has_changed(path)

    def _is_other_shape(self, current: Array, node: Node) -> bool:
        is_plain = can_be_weight(current) and not is_dtensor(current) and tag_of(node) == "$tensor"
        return is_plain and not self._walk.fits(current, node, any_type=True)

    @functools.cached_property
    def _second_look(self) -> Value:
        return self._module.state_dict()

    def _is_copy(self, key: str) -> bool:
        """Reports whether state_dict makes that tensor anew, so that filling it would change nothing."""
        first, second = self._current[key], self._second_look[key]
        return can_be_weight(first) and not is_dtensor(first) and first.data_ptr() != second.data_ptr()

    def _remember(self) -> Value:
        self._before = [_Before(slot) for slot in (*self._reshaped, *(slot for slot, _ in self._assigned))]
        return set_aside(
            self._walk,
            {
                key: self._current[key]
                for key in self._handed
                if key in self._current and not is_lazy(self._current[key])
            },
        )

    def _try(self, state: Value) -> None:
        for slot, tensor in self._assigned:
            slot.put(tensor)
        not_taken = set(self._load(state)) & set(self._handed)
        for before in self._before:
            before.keep_parameter()
        for key in (key for key in self._handed if key in not_taken and key not in self._current):
            if self._walk.bend.strict:
                raise ValueError(f"{key} is in the checkpoint, and the module does not take it")
            self._walk.plan.note_unexpected(child_path(self._path, plain_name(key)))
            not_taken.remove(key)
        for key, stored in ({key: state[key] for key in not_taken} | self._unwritable).items():
            if not _is_equal(self._current.get(key), stored):
                raise ValueError(f"{key} differs in the checkpoint, and the module does not take it back")

    def _undo(self, bring_back: Value) -> None:
        for before in self._before:
            before.restore()
        state = self._module.state_dict()
        state.update(bring_back())
        self._load(state)

    def _load(self, state: Value) -> list[str]:
        """Returns the keys that the module did not take. It may save more than it takes, or less."""
        load = self._module.load_state_dict
        options = {"strict": False} if "strict" in inspect.signature(load).parameters else {}
        return list(getattr(load(state, **options), "unexpected_keys", ()))


def _loads_in_its_own_way(module: Value) -> bool:
    # private: the hooks of a load have no public list
    base, cls = sys.modules["torch.nn"].Module, type(module)
    return bool(
        cls._load_from_state_dict is not base._load_from_state_dict
        or cls.load_state_dict is not base.load_state_dict
        # FSDP's only puts the shards back.
        or any(
            ".fsdp." not in str(getattr(hook, "__module__", ""))
            for hook in module._load_state_dict_pre_hooks.values()
        )
    )


def _is_equal(current: Value, stored: Value) -> bool:
    if derives_from(type(current), "torch", "Tensor") and derives_from(type(stored), "torch", "Tensor"):
        return bool(current.dtype == stored.dtype and current.equal(stored))
    return type(current) is type(stored) and bool(current == stored)

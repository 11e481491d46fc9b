"""Gives a fresh state the keys and shapes that it had when it was saved.

DCP fills only the keys that the state has, and fails on any that the checkpoint lacks. But
training adds and drops keys: an optimizer has moments only for parameters that have had a
gradient, a list grows, and None becomes a tensor.
"""

import dataclasses
import io

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from .._errors import IncompatibleError, log
from .._state.values import Node, Value, children_of
from ._trees import Path, Tree

# What Adam and SGD keep for a parameter. With all of it zero, they go on as if they had nothing.
_ZERO_AT_FIRST = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class Stored:
    """What the ranks' documents say of the state's layout, beyond DCP's Metadata."""

    def __init__(self, documents: list[Node]) -> None:
        self.integer_keys: dict[str, list[int]] = {}
        # By the path of an optimizer's entry for a parameter, that parameter's name or number.
        self.parameters: dict[Path, str | int] = {}
        self.sharded: set[str] = set()
        seen: set[str] = set()
        for document in documents:
            self.integer_keys |= document.get("integer_keys", {})
            self.sharded |= seen & document["tensors"].keys()
            seen |= document["tensors"].keys()
            for name, node in (children_of(document["values"]["state"]) or {}).items():
                path = tuple(document["paths"].get(name, ()))
                if path[-3:-2] == ("param_groups",) and path[-1] == "params" and type(node) is list:
                    keys = (key for key in node if isinstance(key, str | int))
                    self.parameters |= {(*path[:-3], "state", str(key)): key for key in keys}


class Fitting:
    """Changes only the planner's flat copy of the state, until reshape_state is called."""

    def __init__(
        self,
        planner: DefaultLoadPlanner,
        state: Value,
        metadata: Metadata,
        stored: Stored,
        *,
        is_resume: bool,
    ) -> None:
        self._planner, self._description, self._stored, self._is_resume = planner, metadata, stored, is_resume
        self._paths: dict[str, Path] = metadata.planner_data
        self._tree = Tree(planner.original_state_dict)
        self._branches = {path[:depth] for path in self._paths.values() for depth in range(1, len(path))}
        self._leaves = set(self._paths.values())
        # The load_state_dict of such an object decides which shapes it takes.
        self._objects = {key for key, value in state.items() if isinstance(value, Stateful)}
        self._sharded = [value for value in planner.state_dict.values() if isinstance(value, DTensor)]
        self._removed: list[Path] = []
        self._zeroed: list[torch.Tensor] = []
        self._new: dict[str, Value] = {}
        for name, value in list(planner.state_dict.items()):
            if name not in metadata.state_dict_metadata:
                self._leave_out(name, tuple(planner.mappings[name]))
            elif self._has_changed_form(name, value):
                self._add(name)

    def _leave_out(self, name: str, path: Path) -> None:
        """Drops a key if the checkpoint shows that training had none such. Any other, DCP refuses."""
        depth = next(
            n
            for n in range(len(path), -1, -1)
            if n == 0 or path[:n] in self._branches or path[:n] in self._leaves
        )
        entry = self._entry_in(path)
        if entry and entry not in self._branches:  # the parameter had had no gradient
            self._removed.append(path[: len(entry) + 1])
        elif self._is_unused_in_flat_optimizer(name):
            self._zeroed.append(self._planner.state_dict[name])
        elif not self._is_resume or depth == 0:
            return
        elif depth < len(path) and path[:depth] in self._branches:
            if type(path[depth]) is not int:
                return
            self._removed.append(path[: depth + 1])  # the list was shorter
        del self._planner.state_dict[name]

    def _entry_in(self, path: Path) -> Path | None:
        """Returns the start of the path that is an optimizer's entry for a parameter."""
        return next((path[:n] for n in range(2, len(path) + 1) if path[:n] in self._stored.parameters), None)

    def _is_unused_in_flat_optimizer(self, name: str) -> bool:
        """With flatten_optimizer_state_dict, DCP needs a value for each key."""
        start, _, rest = f".{name}".rpartition(".state.")
        parameter, _, key = rest.rpartition(".")
        entries = self._description.state_dict_metadata
        return (
            key in _ZERO_AT_FIRST
            and f"{start}.param_groups.{parameter}.lr"[1:] in entries
            and not any(f"{start}.state.{parameter}.{other}"[1:] in entries for other in _ZERO_AT_FIRST)
        )

    def _has_changed_form(self, name: str, value: Value) -> bool:
        entry = self._description.state_dict_metadata[name]
        if not isinstance(entry, TensorStorageMetadata) or name not in self._paths:
            return False
        if not isinstance(value, torch.Tensor):
            return value is None or isinstance(value, int | float | list)
        may_grow = value.numel() == 0 or self._paths[name][0] in self._objects
        return type(value) is torch.Tensor and may_grow and value.shape != entry.size

    def claims(self) -> dict[str, int]:
        """Returns how much of each stored key's path this rank has. A key that it reads counts one more."""
        claims = {}
        for name, path in self._paths.items():
            if name in self._planner.state_dict:
                claims[name] = len(path) + 1
            elif self._is_resume:
                claims[name] = len(self._tree.follow(path)) - 1
        return claims

    def extend(self, plan: LoadPlan, names: list[str]) -> LoadPlan:
        for name in names:
            self._add(name)
        added = {name: self._planner.state_dict[name] for name in names}
        return dataclasses.replace(
            plan, items=plan.items + create_default_local_load_plan(added, self._description).items
        )

    def _add(self, name: str) -> None:
        entry, value = self._description.state_dict_metadata[name], None
        if isinstance(entry, TensorStorageMetadata):
            value = self._make_tensor(name, entry.size, entry.properties.dtype)
        self._new[name] = self._planner.state_dict[name] = value
        self._planner.mappings[name] = self._paths[name]

    def _make_tensor(self, name: str, size: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """Moments, and whatever else was sharded, lie as the state's tensors of that shape do."""
        may_be_sharded = name in self._stored.sharded or self._entry_in(self._paths[name])
        alike = {
            (x.device_mesh, x.placements): x for x in self._sharded if may_be_sharded and x.shape == size
        }
        if len(alike) == 1:
            return torch.empty_like(alike.popitem()[1], dtype=dtype)
        if alike or (name in self._stored.sharded and self._sharded):
            raise IncompatibleError(
                f"the state lacks {name}, and does not show how to shard it: put a tensor there, "
                "as torch.distributed.checkpoint.state_dict.get_state_dict does for an optimizer"
            )
        before = self._planner.state_dict.get(name)
        return torch.empty(size, dtype=dtype, device=getattr(before, "device", "cpu"))

    def reshape_state(self) -> None:
        for path in self._removed:
            self._tree.remove(path)
        for tensor in self._zeroed:
            tensor.detach().zero_()
        for name, value in self._new.items():
            self._put(name, value)

    def load_bytes(self, item: ReadItem, data: io.BytesIO) -> None:
        """Is the planner's, except that a key such as MultiStepLR's 30 does not get a twin "30"."""
        name, planner = item.dest_index.fqn, self._planner
        if name not in self._paths:
            planner.load_bytes(item, data)
            return
        state, path = planner.original_state_dict, planner.mappings[name]
        found: dict[str, Value] = {}
        planner.original_state_dict, planner.mappings[name] = found, (name,)
        try:
            planner.load_bytes(item, data)
        finally:
            planner.original_state_dict, planner.mappings[name] = state, path
        if name in found:
            self._put(name, found[name], tuple(path))

    def _put(self, name: str, value: Value, path: Path | None = None) -> None:
        path, integers = path or self._paths[name], self._stored.integer_keys.get(name, [])
        entry = self._entry_in(path)
        if entry and type(self._stored.parameters[entry]) is int:  # an older checkpoint does not list it
            integers = [*integers, len(entry) - 1]
        self._tree.put(path, value, integers)


def deal_unread(metadata: Metadata, plans: list[LoadPlan]) -> list[list[str]]:
    """Gives each key that no rank's state has to the ranks that have most of its path, and names the rest."""
    paths = metadata.planner_data
    read = {item.storage_index.fqn for plan in plans for item in plan.items}
    begun = {paths[name][0] for name in read if name in paths}
    dealt: list[list[str]] = [[] for _ in plans]
    added, left = [], []
    for name, path in paths.items():
        claims = [plan.storage_data.get(name, 0) for plan in plans]
        if name in read or max(claims) > len(path):
            continue
        for names, claim in zip(dealt, claims, strict=True):
            if claim == max(claims) > 0:
                names.append(name)
        if max(claims):
            added.append(name)
        elif path[0] in begun and all(getattr(metadata.state_dict_metadata[name], "size", ())):
            left.append(name)
    if added:
        log.warning(
            "the state lacked %d keys, such as %s; hand it to load_state_dict now that it has them",
            len(added),
            added[0],
        )
    if left:
        log.warning(
            "the state lacks %d of the checkpoint's keys, such as %s, so they are not loaded",
            len(left),
            left[0],
        )
    return dealt

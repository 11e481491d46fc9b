"""An optimizer's state_dict goes by the positions of its parameters. It is stored by their names.

Release 0.2 and torch.save stored it by position, so such a state cannot gain, lose or reorder
parameters.
"""

import functools
import itertools
from collections.abc import Container

from .._arrays.lookup import derives_from
from .._arrays.registry import can_be_weight
from .._arrays.torch import is_meta
from .._arrays.view import Array
from . import values
from .arrangement import Arrangement
from .bending.groups import Regrouping
from .families import Names, has_groups, parameters_of, shape_of
from .object_kind import Filling
from .values import Node, Value, child_path, children_of


def by_name(state: Value, unmatched: dict[str, Value], names: Names) -> Value:
    """Renames every part of state that has PyTorch's layout, and takes its optimizer out of unmatched."""
    if _is_usual(state) and (where := _find_source(state, unmatched)) is not None:
        parameters = parameters_of(unmatched.pop(where))
        indexes = [index for group in state["param_groups"] for index in group["params"]]
        name_of = dict(zip(indexes, map(names.of, parameters), strict=True))
        return state | {
            "state": {name_of.get(key, key): entry for key, entry in state["state"].items()},
            "param_groups": [
                g | {"params": [name_of[i] for i in g["params"]]} for g in state["param_groups"]
            ],
        }
    if type(state) is dict:
        return {key: by_name(item, unmatched, names) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(by_name(item, unmatched, names) for item in state)
    return state


def _is_usual(state: Value) -> bool:
    return (
        isinstance(state, dict)
        and isinstance(state.get("state"), dict)
        and isinstance(state.get("param_groups"), list)
        and all(
            isinstance(group, dict) and isinstance(group.get("params"), list)
            for group in state["param_groups"]
        )
        and all(type(index) is int for group in state["param_groups"] for index in group["params"])
    )


def _find_source(state: Value, optimizers: dict[str, Value]) -> str | None:
    """Returns whose state_dict it is, going by its entries or, if those are copies, by its groups."""
    sizes = [len(group["params"]) for group in state["param_groups"]]
    fitting = [
        w for w, o in optimizers.items() if [len(group["params"]) for group in o.param_groups] == sizes
    ]
    entries = set(map(id, state["state"].values()))
    sources = [w for w in fitting if entries & set(map(id, getattr(optimizers[w], "state", {}).values()))]
    return next(iter(sources or fitting), None)


class StateLoad:
    """Makes the state that load_state_dict takes, and then repairs what that call does to it."""

    def __init__(
        self, walk: Filling, optimizer: Value, node: Node, path: str, arrangement: Arrangement, current: Value
    ) -> None:
        self._walk, self._optimizer, self._arrangement, self._path = walk, optimizer, arrangement, path
        # The device then holds the state only once, and a captured CUDA graph keeps its addresses.
        self._fills_in_place = _takes_state_unseen(optimizer)
        self._entries: list[tuple[Array, Value]] = []
        self._groups: list[tuple[Value, Value]] = []
        self.state = self._make(node, path, current)

    def _make(self, node: Node, path: str, like: Value) -> Value:
        if values.class_of(node) is None or (path != self._path and self._walk.held_object(path)):
            return self._walk.make(node, path, like)
        stored = children_of(node) or {}
        keys = _keys_of_parameters(stored)
        if keys is not None and (regrouping := self._arrangement.regrouping(keys)):
            return self._make_regrouped(stored, path, like, regrouping)
        parameters = None if keys is None else self._find_parameters(keys, path)
        if keys is not None and parameters is not None:
            return self._make_usual(stored, path, like, keys, parameters)
        likes = dict(values.items_of(like) or ())
        items = {
            key: self._make(child, child_path(path, key), likes.get(key)) for key, child in stored.items()
        }
        return values.decode_container(node, items)

    def _find_parameters(self, keys: list[list[Value]], path: str) -> dict[Value, Array] | None:
        flat = [key for group in keys for key in group]
        if all(key in self._arrangement.parameters for key in flat):
            return self._arrangement.parameters
        if path == self._path and all(type(key) is int for key in flat) and has_groups(self._optimizer):
            return self._by_position(keys)
        return None

    def _by_position(self, keys: list[list[int]]) -> dict[Value, Array] | None:
        """Is for a checkpoint without names. PyTorch itself would take any other optimizer's state."""
        plan, parameters = self._walk.plan, parameters_of(self._optimizer)
        sizes, stored_sizes = [len(g["params"]) for g in self._optimizer.param_groups], list(map(len, keys))
        shapes = self._walk.document["optimizers"].get(self._path, {}).get("shapes", [])
        if isinstance(shapes, dict):  # a layout of its own, which only looks usual
            return None
        if sizes != stored_sizes:
            plan.misfit(
                self._path,
                f"has groups of {sizes} parameters here, and of {stored_sizes} in the checkpoint, "
                "which has no names for them; leave it out of the load, "
                "or load it with the old model and save that first",
            )
            return None
        self._check_positions_hold(parameters)
        for i, (here, stored) in enumerate(zip(map(shape_of, parameters), shapes, strict=False)):
            if (
                here is not None
                and here != stored
                and not (self._walk.bend.resize and len(here) == len(stored))
            ):
                plan.misfit(
                    self._path, f"has {here} as parameter {i} here, and {stored} in the checkpoint", "resize"
                )
        return dict(zip((key for group in keys for key in group), parameters, strict=True))

    def _check_positions_hold(self, parameters: list[Array]) -> None:
        """Without names, nothing could follow a parameter that is new, or that a rename has put elsewhere."""
        walk, ids = self._walk, set(map(id, parameters))
        if walk.bend.strict and walk.bend.rename is None:
            return
        paths = [
            path
            for path, array in walk.survey.arrays.items()
            if id(array) in ids and walk.survey.path_of(array) == path
        ]
        order = walk.document.get("order_before_rename", {})
        places = [order[path] for path in paths if path in order]
        new = [path for path in paths if walk.stored_at(path) is None]
        if new or places != sorted(places):
            change = f"gain {new[0]}" if new else "follow a rename that reorders its parameters"
            walk.plan.misfit(
                self._path, f"was saved without names, so it cannot {change}; leave it out of the load"
            )

    def _make_usual(
        self, stored: Node, path: str, like: Value, keys: list[list[Value]], parameters: dict[Value, Array]
    ) -> Value:
        walk = self._walk
        positions = {key: i for i, key in reversed(list(enumerate(key for group in keys for key in group)))}
        state = self._make_entries(stored, path, like, positions, parameters, left_out=())
        for i, (node, own_keys) in enumerate(zip(stored["param_groups"], keys, strict=True)):
            live = self._arrangement.group_with([parameters[key] for key in own_keys])
            group = walk.make(
                node, f"{path}.param_groups.{i}", live and live | {"params": None}, reuse=self._fills_in_place
            )
            state["param_groups"].append(group | {"params": [positions[key] for key in own_keys]})
            self._groups.append((live, group))
        return state

    def _make_regrouped(self, stored: Node, path: str, like: Value, regrouping: Regrouping) -> Value:
        """The state goes by the positions that the parameters have now."""
        positions = regrouping.positions
        left_out = {name for group in regrouping.names for name in group} - positions.keys()
        state = self._make_entries(stored, path, like, positions, self._arrangement.parameters, left_out)
        groups = regrouping.make_groups(stored["param_groups"], path, reuse=self._fills_in_place)
        places, known = itertools.count(), set(positions.values())
        for live, settings in groups:
            own = [next(places) for _ in live["params"]]
            for position, parameter in zip(own, live["params"], strict=True):
                if position not in known:
                    self._keep_entry(state, position, parameter)
            state["param_groups"].append(settings | {"params": own})
        self._groups += groups
        return state

    def _make_entries(
        self,
        stored: Node,
        path: str,
        like: Value,
        positions: dict[Value, int],
        parameters: dict[Value, Array],
        left_out: Container[Value],
    ) -> Value:
        """Returns the state, but for its groups."""
        likes, reuse = dict(values.items_of(like) or ()), self._fills_in_place
        state = {
            key: self._make(node, child_path(path, key), likes.get(key))
            for key, node in stored.items()
            if key not in ("state", "param_groups")
        }
        state["state"], state["param_groups"] = {}, []
        for key, node in (children_of(stored["state"]) or {}).items():
            if key in positions:
                parameter = parameters[key]
                live = self._optimizer.state.get(parameter) if reuse else None
                follower = self._arrangement.follower(key, parameter)
                entry = follower.make(node, f"{path}.state.{key}", live, reuse=reuse)
                if entry is None and node is not None:
                    self._keep_entry(state, positions[key], parameter)
                else:
                    state["state"][positions[key]] = entry
                    self._entries.append((parameter, entry))
            elif key not in left_out:
                state["state"][key] = self._walk.make(node, f"{path}.state.{key}")
        return state

    def _keep_entry(self, state: Value, position: int, parameter: Array) -> None:
        """Most optimizers have none yet, and will start one with a step count of 0."""
        entry = getattr(self._optimizer, "state", {}).get(parameter)
        if any(map(is_meta, self._walk.live_parts(entry))):
            name = self._walk.survey.path_of(parameter)
            self._walk.plan.misfit(
                f"{self._path}.state.{name}", "is on the meta device, and not in the checkpoint"
            )
        elif entry:
            state["state"][position] = entry
            self._entries.append((parameter, entry))

    def run(self, state: Value) -> None:
        self._arrangement.load(self._optimizer.load_state_dict, state)
        states = {id(m.state): m.state for m in self._arrangement.members.values() if hasattr(m, "state")}
        keys = [(state, set(map(id, state))) for state in states.values()]
        for parameter, stored in self._entries:
            holders = [state for state, ids in keys if parameter is not None and id(parameter) in ids]
            if len(holders) == 1:
                holders[0][parameter] = _as_stored(holders[0][parameter], stored, self._fills_in_place)
        for live, stored in self._groups if self._fills_in_place else ():
            live.update({key: value for key, value in stored.items() if can_be_weight(value)})


def _takes_state_unseen(optimizer: Value) -> bool:
    """Is False for one that may look at the values as it loads, which is before they are filled in place."""
    cls = type(optimizer)
    if derives_from(cls, "torch.optim", "LBFGS"):
        return False
    is_pytorchs = all(
        method.__module__.startswith("torch.optim.") for method in (cls.load_state_dict, cls.__setstate__)
    )
    # private: the hooks of a load have no public list
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    has_hooks = any(getattr(optimizer, name, None) for name in hooks)
    return cls.__module__.startswith("torch.optim.") or (is_pytorchs and not has_hooks)


def _keys_of_parameters(stored: dict[Value, Node]) -> list[list[Value]] | None:
    """Returns the names or positions in each group, if the layout is PyTorch's."""
    if "state" not in stored or type(stored.get("param_groups")) is not list:
        return None
    keys = [(children_of(group) or {}).get("params") for group in stored["param_groups"]]
    is_usual = all(type(own) is list and all(type(key) in (int, str) for key in own) for own in keys)
    return keys if is_usual else None  # type: ignore[return-value]


def _as_stored(loaded: Value, stored: Value, is_in_place: bool) -> Value:
    """load_state_dict casts all tensors to their parameter's type, which rounds float32 moments
    of bfloat16 weights. It also garbles text.
    """
    again = functools.partial(_as_stored, is_in_place=is_in_place)
    if derives_from(type(stored), "torch", "Tensor") and derives_from(type(loaded), "torch", "Tensor"):
        return stored.to(loaded.device) if is_in_place or loaded.dtype != stored.dtype else loaded
    if isinstance(stored, dict) and isinstance(loaded, dict):
        loaded.update({key: again(loaded[key], item) for key, item in stored.items() if key in loaded})
    elif type(stored) in (list, tuple) and type(loaded) is type(stored) and len(loaded) == len(stored):
        return type(stored)(map(again, loaded, stored))
    return stored if isinstance(stored, str) else loaded

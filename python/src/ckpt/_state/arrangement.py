"""Lets an optimizer take a state that goes by position, whatever order its parameters have now.

For the time of its load_state_dict, the groups are put as they were when it was saved.
"""

import functools
from collections.abc import Callable

from .._arrays.lookup import derives_from
from .._arrays.view import Array
from .families import Names, shape_of
from .object_kind import Filling
from .values import Value

Group = dict[str, Value]

# The lists in which PyTorch's schedulers keep one item for each group.
_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
_MOST_NAMED = 3  # in a message


class Arrangement:
    """Matches the stored parameters of value's optimizers with the live ones. Only load changes them."""

    def __init__(self, walk: Filling, value: Value, path: str) -> None:
        self._walk, self._path = walk, path
        self._names = Names(walk.survey, value, path)
        self.members = self._names.members
        self.parameters: dict[str, Array] = {}  # by their stored names
        self.is_regrouped = False
        self._stored_groups: dict[str, list[tuple[Group, list[Array]]]] = {}
        self._new_groups: dict[frozenset[int], Group] = {}
        self._keeps_stored_order: set[str] = set()
        self._before = [_Snapshot(member) for member in self.members.values()]

        facts = walk.document["optimizers"].get(path, {})
        if self.members and "groups" in facts and self._find_parameters(facts["shapes"]):
            for where, groups in facts["groups"].items():
                if where in self.members:
                    self._match_groups(where, groups)

    def _find_parameters(self, shapes: dict[str, list[int] | None]) -> bool:
        """Those whose names the live state lacks are taken in order."""
        own = {name: p for name, p in self._names.parameters.items() if name not in self._names.numbered}
        for name in shapes:
            found = self._walk.survey.arrays.get(name, own.get(name))
            if found is not None:
                self.parameters[name] = found
        claimed = set(map(id, self.parameters.values()))
        left = [p for p in self._names.parameters.values() if id(p) not in claimed]
        unknown = [name for name in shapes if name not in self.parameters]
        if len(left) < len(unknown):
            self._misfit(f"had {_some(unknown[len(left) :])} when it was saved, which this state lacks")
            return False
        for name, parameter in zip(unknown, left, strict=False):
            self.parameters[name] = parameter
            here, stored = shape_of(parameter), shapes[name]
            if here != stored and None not in (here, stored):
                self._misfit(f"has {here} as {name} here, and {stored} in the checkpoint")
        return True

    def _match_groups(self, where: str, names: list[list[str]]) -> None:
        member = self.members[where]
        stored = [[self.parameters[name] for name in group] for group in names]
        unmatched, matched = list(member.param_groups), []
        for parameters in stored:
            ids = _ids(parameters)
            place = next((i for i, group in enumerate(unmatched) if _ids(group["params"]) == ids), None)
            matched.append(None if place is None else unmatched.pop(place))

        if unmatched or None in matched:
            if not self._may_regroup(where, only_adds=not unmatched):
                self._misfit(_describe_difference(member, stored, names, self._names))
                return
            self.is_regrouped = True
            self._keeps_stored_order.add(where)
        elif derives_from(type(member), "torch.optim", "LBFGS"):  # its history is one flat vector
            self._keeps_stored_order.add(where)
        else:
            self._plan_schedulers(member, matched)
        self._stored_groups[where] = [
            (group or self._other_group(member, unmatched, parameters), parameters)
            for group, parameters in zip(matched, stored, strict=True)
        ]

    def _may_regroup(self, where: str, *, only_adds: bool) -> bool:
        """Reports whether training made the difference, and not an edit of the script."""
        if only_adds and self._walk.document.get("start_unknown"):
            return True
        return self._walk.has_changed("groups", self._walk.survey.path_of(self.members[where]) or "")

    def _other_group(self, member: Value, unmatched: list[Group], parameters: list[Array]) -> Group:
        """A wrapper may share its groups with the optimizer within, so both get the same new one."""
        ids = _ids(parameters)
        if ids not in self._new_groups:
            self._new_groups[ids] = (
                unmatched.pop(0) if unmatched else {**getattr(member, "defaults", {}), "params": []}
            )
        return self._new_groups[ids]

    def _plan_schedulers(self, member: Value, matched: list[Group | None]) -> None:
        place = {id(group): i for i, group in enumerate(matched)}
        order = [place[id(group)] for group in member.param_groups]
        if order == sorted(order):
            return
        for scheduler in self._walk.survey.objects.values():
            if getattr(scheduler, "optimizer", None) is member and hasattr(scheduler, "last_epoch"):
                self._walk.plan.last.append(functools.partial(_reorder_rates, scheduler, order))

    def _misfit(self, problem: str) -> None:
        self._walk.plan.misfit(self._path, problem)

    def group_with(self, parameters: list[Array]) -> Group | None:
        """Returns the group that is to have just these."""
        ids = _ids(parameters)
        planned = (pair for groups in self._stored_groups.values() for pair in groups)
        live = ((g, g["params"]) for member in self.members.values() for g in member.param_groups)
        return next((group for group, own in (*planned, *live) if _ids(own) == ids), None)

    def load(self, load: Callable[[Value], object], state: Value) -> None:
        for where, groups in self._stored_groups.items():
            self.members[where].param_groups[:] = [group for group, _ in groups]
            for group, parameters in groups:
                group["params"][:] = parameters
        self._keeping_identity(lambda: load(state))
        for where, before in zip(self.members, self._before, strict=True):
            if where in self._stored_groups and where not in self._keeps_stored_order:
                before.restore_order()

    def undo(self, load_old_state: Callable[[], object]) -> None:
        for before in self._before:
            before.restore()
        self._keeping_identity(load_old_state)

    def _keeping_identity(self, load: Callable[[], object]) -> None:
        """load_state_dict replaces the groups and the state, which a wrapper may share with what it wraps."""
        snapshots = [_Snapshot(member) for member in self.members.values()]
        load()
        for snapshot in snapshots:
            snapshot.move_into_old_containers()


class _Snapshot:
    """An optimizer's containers, and what they hold. It copies no tensor."""

    def __init__(self, optimizer: Value) -> None:
        self._optimizer = optimizer
        self._list = optimizer.param_groups
        self._groups = [(group, dict(group), list(group["params"])) for group in self._list]
        self._state = vars(optimizer).get("state")
        self._entries = dict(self._state) if isinstance(self._state, dict) else None

    def restore_order(self) -> None:
        self._list[:] = [group for group, _, _ in self._groups]
        for group, settings, parameters in self._groups:
            group["params"][:] = parameters
            if "param_names" in settings:
                group["param_names"] = settings["param_names"]
            else:
                group.pop("param_names", None)

    def restore(self) -> None:
        for group, settings, _ in self._groups:
            _refill(group, settings)
        self.restore_order()
        self._optimizer.param_groups = self._list
        if self._entries is not None:
            self._optimizer.state = _refill(self._state, self._entries)

    def move_into_old_containers(self) -> None:
        optimizer = self._optimizer
        if len(optimizer.param_groups) == len(self._groups):
            pairs = zip(self._groups, list(optimizer.param_groups), strict=True)
            self._list[:] = [_refill(old, new) for (old, _, _), new in pairs]
            optimizer.param_groups = self._list
        if self._entries is not None:
            optimizer.state = _refill(self._state, optimizer.state)


def _refill(old: Value, new: Value) -> Value:
    if old is not new:
        old.clear()
        old.update(new)
    return old


def _ids(parameters: list[Array]) -> frozenset[int]:
    return frozenset(map(id, parameters))


def _reorder_rates(scheduler: Value, order: list[int]) -> None:
    for name in _FOR_EACH_GROUP:
        items = vars(scheduler).get(name)
        if isinstance(items, list) and len(items) == len(order):
            setattr(scheduler, name, [items[i] for i in order])


def _describe_difference(
    member: Value, stored: list[list[Array]], names: list[list[str]], live: Names
) -> str:
    here = {id(p): live.of(p) for group in member.param_groups for p in group["params"]}
    there = {id(p): name for pairs in map(zip, stored, names) for p, name in pairs}
    if extra := [name for key, name in here.items() if key not in there]:
        return f"trains {_some(extra)} here, and not in the checkpoint"
    if missing := [name for key, name in there.items() if key not in here]:
        return f"trains {_some(missing)} in the checkpoint, and not here"
    sizes = [len(group["params"]) for group in member.param_groups]
    return f"groups its parameters otherwise: {sizes} here, and {list(map(len, stored))} in the checkpoint"


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

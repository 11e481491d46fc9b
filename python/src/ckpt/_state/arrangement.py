"""Lets an optimizer take a state that goes by position, whatever order its parameters have now.

For the time of its load_state_dict, the groups are put as they were when it was saved.
"""

from collections.abc import Callable

from .._arrays.lookup import derives_from
from .._arrays.view import Array
from .bending.entries import Follower
from .bending.groups import Group, Regrouping, plan_schedulers
from .bending.options import Option
from .families import Names, parameters_of, shape_of
from .object_kind import Filling
from .values import Value

_MOST_NAMED = 3  # in a message


class Arrangement:
    """Matches the stored parameters of value's optimizers with the live ones. Only load changes them."""

    def __init__(self, walk: Filling, value: Value, path: str) -> None:
        self._walk, self._path = walk, path
        self._names = Names(walk.survey, value, path)
        self.members = self._names.members
        self.parameters: dict[str, Array] = {}  # by their stored names
        self.is_regrouped = False
        self.resized: list[str] = []  # the parameters that the load resizes
        self._regroupings: list[Regrouping] = []
        self._group_of: dict[int, Group] | None = None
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
        if not self._walk.bend.strict:
            left, unknown = self._only_nameless(left, unknown)
            if len(left) != len(unknown):
                self._misfit(
                    f"has {len(left)} parameters without a name here, and {len(unknown)} in the checkpoint, "
                    "and nothing tells which is which; put their module in the state"
                )
                return False
        if len(left) < len(unknown):
            self._misfit(
                f"had {_some(unknown[len(left) :])} when it was saved, which this state lacks", "strict"
            )
            return False
        self.parameters.update(zip(unknown, left, strict=False))
        for name, parameter in self.parameters.items():
            here, stored = shape_of(parameter), shapes[name]
            if here is None or stored is None or here == stored:
                continue
            if self._walk.bend.resize and len(here) == len(stored):
                self.resized.append(name)
            elif name in unknown:
                self._misfit(f"has {here} as {name} here, and {stored} in the checkpoint", "resize")
        return True

    def _only_nameless(self, left: list[Array], unknown: list[str]) -> tuple[list[Array], list[str]]:
        """Returns those that can go only by order. A new layer must not get the moments of a dropped one."""
        own = f"{self._path}.parameters."
        has_no_paths = all(self._walk.survey.path_of(parameter) is None for parameter in left)
        if not self.parameters and (has_no_paths or all(name.startswith(own) for name in unknown)):
            return left, unknown
        left = [parameter for parameter in left if self._names.of(parameter) in self._names.numbered]
        unknown = [name for name in unknown if name.startswith(f"{own}#")]
        return (left, unknown) if left and unknown else ([], [])

    def _match_groups(self, where: str, names: list[list[str]]) -> None:
        member = self.members[where]
        is_flat = derives_from(type(member), "torch.optim", "LBFGS")  # its history is one vector
        if is_flat and self.resized:
            self._misfit(
                "keeps one history for all parameters, which cannot be resized; leave it out of the load"
            )
        if not all(name in self.parameters for group in names for name in group):
            self._keep_live_groups(member, names, is_flat)
            return
        stored = [[self.parameters[name] for name in group] for group in names]
        unmatched, matched = list(member.param_groups), []
        for parameters in stored:
            ids = _ids(parameters)
            place = next((i for i, group in enumerate(unmatched) if _ids(group["params"]) == ids), None)
            matched.append(None if place is None else unmatched.pop(place))

        if unmatched or None in matched:
            may_regroup = self._may_regroup(where, only_adds=not unmatched)
            if not self._walk.bend.strict and (not may_regroup or self._has_new_parameter(member)):
                self._keep_live_groups(member, names, is_flat)
                return
            if not may_regroup:
                self._misfit(_describe_difference(member, stored, names, self._names), "strict")
                return
            self.is_regrouped = True
            self._keeps_stored_order.add(where)
        elif is_flat:
            self._keeps_stored_order.add(where)
        else:
            self._plan_schedulers(member, matched)
        self._stored_groups[where] = [
            (group or self._other_group(member, unmatched, parameters), parameters)
            for group, parameters in zip(matched, stored, strict=True)
        ]

    def _has_new_parameter(self, member: Value) -> bool:
        known = _ids(list(self.parameters.values()))
        others = (self._names.of(p) for p in parameters_of(member) if id(p) not in known)
        return any(self._walk.stored_at(name) is None for name in others)

    def _keep_live_groups(self, member: Value, names: list[list[str]], is_flat: bool) -> None:
        if is_flat:
            self._misfit(
                "keeps one history for all parameters, so it cannot have others; leave it out of the load"
            )
            return
        regrouping = Regrouping(self._walk, member, names, self.parameters)
        regrouping.report(self._path, self._names)
        regrouping.plan_schedulers()
        self._regroupings.append(regrouping)

    def regrouping(self, names: list[list[Value]]) -> Regrouping | None:
        """Returns how the state of those stored groups is to be dealt, if the script has other groups."""
        return next((each for each in self._regroupings if each.names == names), None)

    def check_is_followed(self, *, can_resize: bool) -> None:
        """Refuses a state that goes by position in a layout of its own, if the positions have changed."""
        followed = [each.names for each in self._regroupings if each.is_followed]
        if any(each.names not in followed for each in self._regroupings) or (self.resized and not can_resize):
            self._misfit(
                "lays out an optimizer's state in its own way, which cannot follow changed parameters; "
                "leave it out of the load, or put the optimizer in the state by itself"
            )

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
        if order != sorted(order):
            plan_schedulers(self._walk, member, order, len(order))

    def _misfit(self, problem: str, *options: Option) -> None:
        self._walk.plan.misfit(self._path, problem, *options)

    def follower(self, name: Value, parameter: Array) -> Follower:
        if self._group_of is None:
            groups = [group for member in self.members.values() for group in member.param_groups]
            self._group_of = {id(p): group for group in groups for p in group["params"]}
        return Follower(self._walk, parameter, name, self._group_of.get(id(parameter)))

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

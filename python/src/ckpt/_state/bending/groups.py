"""An optimizer that the script now gives other parameters or groups. The script's groups stay."""

import functools
from collections.abc import Callable, Sequence

from ..._arrays.registry import can_be_weight
from ..._arrays.view import Array
from ..families import Names, parameters_of
from ..object_kind import Filling
from ..values import Node, Value

Group = dict[str, Value]

# The lists in which PyTorch's schedulers keep one item for each group.
_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class Regrouping:
    """A group takes stored settings only from the one group that it plainly continues.

    A new group keeps the script's, and so do groups that were split or merged, which is done to
    give them other settings.
    """

    def __init__(
        self, walk: Filling, optimizer: Value, names: list[list[str]], parameters: dict[str, Array]
    ) -> None:
        """names are the stored groups, and parameters what the state has of those."""
        self.names = names
        self.is_followed = False
        self._walk, self._optimizer = walk, optimizer
        place = {id(parameter): i for i, parameter in enumerate(parameters_of(optimizer))}
        # Of the stored parameters that the optimizer still has.
        self.positions = {
            name: place[id(parameters[name])]
            for group in names
            for name in group
            if id(parameters.get(name)) in place
        }
        origin = {id(parameters[n]): i for i, group in enumerate(names) for n in group if n in self.positions}
        self._origins = [
            sorted({origin[id(p)] for p in group["params"] if id(p) in origin})
            for group in optimizer.param_groups
        ]
        everyones = [i for own in self._origins for i in own]
        self._sources = [
            own[0] if len(own) == 1 == everyones.count(own[0]) else None for own in self._origins
        ]
        self._stored: list[Group] = []

    def report(self, path: str, live: Names) -> None:
        plan, kept = self._walk.plan, set(self.positions.values())
        if not kept:
            plan.misfit(path, "shares no parameter with the checkpoint; leave it out of the load", "rename")
        parameters = parameters_of(self._optimizer)
        plan.missing += [f"{path}.state.{live.of(p)}" for i, p in enumerate(parameters) if i not in kept]
        plan.missing += [
            f"{path}.param_groups.{i}" for i, source in enumerate(self._sources) if source is None
        ]
        plan.unexpected += [
            f"{path}.state.{n}" for group in self.names for n in group if n not in self.positions
        ]
        plan.unexpected += [
            f"{path}.param_groups.{i}" for i in range(len(self.names)) if i not in self._sources
        ]

    def make_groups(self, nodes: list[Node], path: str, *, reuse: bool) -> list[tuple[Group, Group]]:
        """Returns each of the optimizer's groups with the settings that it is to have."""
        self.is_followed, groups = True, self._optimizer.param_groups
        heirs = dict(zip(self._sources, map(_settings, groups), strict=True))
        self._stored[:] = [
            _settings(self._walk.make(node, f"{path}.param_groups.{i}", heirs.get(i), reuse=reuse))
            for i, node in enumerate(nodes)
        ]
        return [
            (group, _settings(group) if source is None else self._stored[source])
            for group, source in zip(groups, self._sources, strict=True)
        ]

    def plan_schedulers(self) -> None:
        plan_schedulers(self._walk, self._optimizer, self._sources, len(self.names), self._catch_up)

    def _catch_up(self) -> None:
        """A group that keeps its own settings joins the schedule where that stands."""
        groups = self._optimizer.param_groups
        for group, source, origins in zip(groups, self._sources, self._origins, strict=True):
            stored = self._stored[origins[0] if origins else 0] if self._stored else {}
            if source is None and "initial_lr" in group and stored.get("initial_lr"):
                rate = float(group["initial_lr"]) * float(stored["lr"]) / float(stored["initial_lr"])
                group["lr"] = group["lr"].fill_(rate) if can_be_weight(group["lr"]) else rate


def _settings(group: Group) -> Group:
    return {key: value for key, value in (group or {}).items() if key not in ("params", "param_names")}


def plan_schedulers(
    walk: Filling,
    optimizer: Value,
    sources: Sequence[int | None],
    count: int,
    catch_up: Callable[[], None] | None = None,
) -> None:
    """Puts what schedulers keep for each group in the order of the live groups, once they are loaded.

    sources has, for each live group, which of the count stored ones it continues.
    """

    def follow(scheduler: Value, before: dict[str, list[Value]]) -> None:
        # A list that is still the same object was not loaded.
        loaded = {
            name: items
            for name in _FOR_EACH_GROUP
            if (items := vars(scheduler).get(name)) is not before.get(name)
        }
        if loaded and catch_up:
            catch_up()
        for name, items in loaded.items():
            if isinstance(items, list) and len(items) == count:
                rates = [group["lr"] for group in optimizer.param_groups]
                own = rates if name == "_last_lr" else before.get(name, rates)
                setattr(scheduler, name, [own[i] if s is None else items[s] for i, s in enumerate(sources)])

    for scheduler in {id(value): value for value in walk.survey.objects.values()}.values():
        if getattr(scheduler, "optimizer", None) is optimizer and hasattr(scheduler, "last_epoch"):
            walk.plan.last.append(functools.partial(follow, scheduler, dict(vars(scheduler))))

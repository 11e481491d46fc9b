"""ZeroRedundancyOptimizer. Each rank saves the state of its own parameters, with no consolidation."""

import functools
import sys
from collections.abc import Iterable

from .._arrays.view import Array, LacksData
from .arrangement import Arrangement
from .families import is_zero_redundancy, parameters_of
from .object_kind import Filling, Saving, Writer
from .optimizer_state import by_name
from .optimizers import OptimizerKind, make_entries
from .plan import Call
from .values import Node, Value, children_of

# Each group with its settings, and the state of this rank's parameters.
_State = tuple[list[tuple[Value, Value]], dict[Array, Value]]


class ZeroKind(OptimizerKind):
    def owns(self, cls: type) -> bool:
        return is_zero_redundancy(cls)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        if value._overlap_with_ddp:  # private: there is no public way to ask
            raise LacksData("a ZeroRedundancyOptimizer that steps inside DDP; turn overlap_with_ddp off")
        names, inner = self._describe(walk, value, path), value.optim
        own = {names.of(parameter): inner.state.get(parameter) for parameter in parameters_of(inner)}
        walk.encode_extra(own, f"{path}.state", Writer.EACH_RANK)
        groups = sys.modules["torch.optim"].Optimizer.state_dict(value) | {"state": {}}
        return walk.encode(by_name(groups, {"": value}, names), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        # Another order of the parameters is another deal among the ranks, so only the names count.
        arrangement = self._arrange(walk, value, path)
        if arrangement.is_regrouped:
            walk.plan.misfit(path, "gained or lost parameters during training; do the same before the load")
        stored_groups = (children_of(node) or {}).get("param_groups")
        if stored_groups is None:
            walk.plan.misfit(path, "is an optimizer here, and not in the checkpoint")
        if stored_groups is None or walk.plan.misfits:
            return
        groups = _make_groups(walk, arrangement, stored_groups, path)
        mine = set(map(id, parameters_of(value.optim)))
        wanted = {
            name: parameter for name, parameter in arrangement.parameters.items() if id(parameter) in mine
        }
        nodes = _find_entries(walk, f"{path}.state", wanted.keys())
        known = set(map(id, wanted.values()))
        entries = {
            parameter: entry for parameter, entry in value.optim.state.items() if id(parameter) not in known
        }
        entries |= make_entries(arrangement, nodes, wanted, path)

        def remember() -> _State:
            return [(group, dict(group)) for group in value.param_groups], dict(value.optim.state)

        walk.plan.calls.append(
            Call(path, functools.partial(_load, value), (groups, entries), remember, is_last=True)
        )

    def contents(self, value: Value) -> Iterable[Value]:
        return super().contents(value.optim) if hasattr(value, "optim") else ()

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        return super().arrays_to_come(value.optim) if hasattr(value, "optim") else ()


def _make_groups(
    walk: Filling, arrangement: Arrangement, nodes: list[Node], path: str
) -> list[tuple[Value, Value]]:
    if regrouping := arrangement.regrouping([(children_of(node) or {})["params"] for node in nodes]):
        return regrouping.make_groups(nodes, path, reuse=False)
    groups = []
    for i, node in enumerate(nodes):
        settings = walk.make(node, f"{path}.param_groups.{i}")
        settings.pop("param_names", None)
        groups.append(
            (arrangement.group_with([arrangement.parameters[n] for n in settings.pop("params")]), settings)
        )
    return groups


def _find_entries(walk: Filling, path: str, names: Iterable[str]) -> dict[str, Node]:
    """Reads what other ranks saved only if the parameters were dealt in another way."""
    nodes, wanted = dict(children_of(walk.document["extras"][path]) or {}), set(names)
    for rank in range(walk.saved_world_size):
        if wanted <= nodes.keys():
            break
        nodes = (children_of(walk.document_of(rank)["extras"][path]) or {}) | nodes
    return nodes


def _load(optimizer: Value, state: _State) -> None:
    groups, entries = state
    for group, settings in groups:
        group.update(settings)  # each step hands them on to the optimizer within
    optimizer.optim.state.clear()
    optimizer.optim.state.update(entries)


KIND = ZeroKind()

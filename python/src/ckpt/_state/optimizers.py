"""PyTorch's optimizers, and those that wrap them."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator

from .._arrays.lookup import derives_from
from .._arrays.registry import can_be_weight, checksums
from .._arrays.view import Array
from .._peers import Peers
from . import families, replicas, values
from .arrangement import Arrangement
from .families import Names, parameters_of
from .object_kind import Filling, ObjectKind, Saving, Surveyed, Surveying, Writer
from .optimizer_state import StateLoad, by_name
from .plan import Call
from .stateful import set_aside
from .values import Node, Value, children_of


class OptimizerKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.optim", "Optimizer")

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        walk.visit_attributes(value, path)
        if families.has_groups(value):
            walk.facts("groups")[path] = [frozenset(map(id, group["params"])) for group in value.param_groups]

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        names = self._describe(walk, value, path)
        if derives_from(type(value), "accelerate.optimizer", "AcceleratedOptimizer"):  # it has no state
            writer = walk.writers.get(id(value.optimizer), writer)
        unmatched = dict(names.members)
        node = walk.encode(by_name(value.state_dict(), unmatched, names), path, writer)
        for where, member in unmatched.items():
            if where:
                _encode_wrapped(walk, member, names, f"{path}.{where}", writer)
            else:
                _encode_entries(walk, member, names, f"{path}.state", writer)
        return node

    def _describe(self, walk: Saving, value: Value, path: str) -> Names:
        names = Names(walk.survey, value, path)
        walk.document["optimizers"][path] = {"class": type(value).__name__, **names.describe()}
        walk.at_end(functools.partial(_encode_own_parameters, walk, names))
        return names

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        if not values.is_mapping(node) and type(value).state_dict is _base().state_dict:
            walk.plan.misfit(path, "is an optimizer here, and not in the checkpoint")
            return
        arrangement = self._arrange(walk, value, path)
        _plan_load(walk, value, node, path, arrangement)
        for where, member in arrangement.members.items():
            if where and (extra := walk.extra(f"{path}.{where}")):
                _plan_load(walk, member, extra, f"{path}.{where}", arrangement)
        stored = children_of(walk.extra(f"{path}.state")) or {}
        entries = make_entries(arrangement, stored, arrangement.parameters, path)
        arrangement.check_is_followed(can_resize=True)
        if entries:
            walk.plan.last.append(functools.partial(_put_entries, value, entries))

    def _arrange(self, walk: Filling, value: Value, path: str) -> Arrangement:
        facts = walk.document["optimizers"].get(path, {})
        if facts.get("class", type(value).__name__) != type(value).__name__:
            walk.plan.misfit(path, f"is {type(value).__name__} here, and {facts['class']} in the checkpoint")
        arrangement = Arrangement(walk, value, path)
        for name, parameter in arrangement.parameters.items():
            if node := walk.extra(name):
                walk.fill(parameter, node, name)
        return arrangement

    def contents(self, value: Value) -> Iterable[Value]:
        members = families.members_of(value).values()
        return [entry for member in members for entry in vars(member).get("state", {}).values()]

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        if not families.has_groups(value) or any(self.contents(value)):
            return
        for group in value.param_groups:
            moments = 2 if "betas" in group else 1 if group.get("momentum") else 0
            yield from moments * [parameter for parameter in group["params"] if parameter.requires_grad]


def make_entries(
    arrangement: Arrangement, nodes: dict[str, Node], parameters: dict[str, Array], path: str
) -> dict[Array, Value]:
    """Returns the state of those parameters that have one among nodes."""
    entries = {
        parameter: arrangement.follower(name, parameter).make(nodes[name], f"{path}.state.{name}")
        for name, parameter in parameters.items()
        if name in nodes
    }
    return {parameter: entry for parameter, entry in entries.items() if entry is not None}


def _base() -> Value:
    return sys.modules["torch.optim"].Optimizer


def _encode_wrapped(walk: Saving, optimizer: Value, names: Names, path: str, writer: Writer) -> None:
    """A wrapper's state_dict often leaves out the optimizer within it."""
    arrays = list(_arrays_in(list(vars(optimizer).get("state", {}).values())))
    if not (arrays and all(map(walk.holds, arrays))):
        walk.encode_extra(by_name(optimizer.state_dict(), {"": optimizer}, names), path, writer)


def _encode_entries(walk: Saving, optimizer: Value, names: Names, path: str, writer: Writer) -> None:
    """A layout of its own may key the state by addresses, which no load can find again."""
    entries = vars(optimizer).get("state", {})
    named = {
        names.of(parameter): entries[parameter]
        for parameter in parameters_of(optimizer)
        if parameter in entries
    }
    if named:
        walk.encode_extra(named, path, writer)


def _encode_own_parameters(walk: Saving, names: Names) -> None:
    """Stores those that nothing else in the state holds, such as a learned temperature."""
    for name, parameter in names.parameters.items():
        if not walk.survey.is_saved_by_itself(parameter) and not walk.holds(parameter):
            walk.encode_extra(parameter, name, walk.writers.get(id(parameter), Writer.EACH_RANK))


def _plan_load(walk: Filling, optimizer: Value, node: Node, path: str, arrangement: Arrangement) -> None:
    is_pytorchs = type(optimizer).load_state_dict is _base().load_state_dict
    # PyTorch's call replaces the state and copies into none of it, so the arrangement alone can undo it.
    current = None if is_pytorchs else optimizer.state_dict()
    load = StateLoad(walk, optimizer, node, path, arrangement, current)

    def undo(bring_back: Callable[[], Value]) -> None:
        arrangement.undo(lambda: is_pytorchs or optimizer.load_state_dict(bring_back()))

    remember = functools.partial(set_aside, walk, current)
    walk.plan.calls.append(Call(path, load.run, load.state, remember, undo, is_last=True))


def _put_entries(optimizer: Value, entries: dict[Array, Value]) -> None:
    for address in [key for key in optimizer.state if type(key) is int]:
        del optimizer.state[address]
    optimizer.state.update(entries)


def find_shared(survey: Surveyed, writers: dict[int, Writer], peers: Peers) -> dict[int, bytes]:
    """Adds to writers the optimizers whose state all ranks share. It is collective.

    Equal parameters are no proof: ranks may average their weights and not their gradients,
    or each update only a part of them. It returns the checksums that it has made, by ID.
    """
    shared = {}
    tensors: dict[str, Array] = {}
    for path, optimizer in survey.objects.items():
        is_plain = families.has_groups(optimizer) and type(optimizer).state_dict is _base().state_dict
        if is_plain and all(writers.get(id(p)) is Writer.ANY_RANK for p in parameters_of(optimizer)):
            shared[id(optimizer)] = Writer.ANY_RANK
            for key, entry in optimizer.state.items():
                name = survey.path_of(key) if can_be_weight(key) else key
                tensors |= {ascii((path, name, i)): tensor for i, tensor in enumerate(_arrays_in(entry))}
            settings = [
                value for group in optimizer.param_groups for key, value in group.items() if key != "params"
            ]
            tensors |= {ascii((path, i)): tensor for i, tensor in enumerate(_arrays_in(settings))}
    table = dict(zip(tensors, checksums(list(tensors.values())), strict=True))
    if replicas.is_meant_to_be_equal(table, peers):
        writers |= shared
    return {id(tensors[name]): checksum for name, checksum in table.items()}


def _arrays_in(value: Value) -> Iterator[Array]:
    if can_be_weight(value):
        yield value
    for _, item in values.items_of(value) or ():
        yield from _arrays_in(item)


KIND = OptimizerKind()

"""PyTorch's optimizers."""

import functools
from collections.abc import Iterable

from .._arrays.lookup import derives_from
from .._arrays.registry import can_be_weight
from .._arrays.view import Array
from .object_kind import Filling, ObjectKind, Saving, Writer
from .plan import Call
from .values import Node, Value, child_path, children_of


class OptimizerKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "torch.optim", "Optimizer")

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        parameters = _parameters_of(value)
        shapes = [list(parameter.shape) for parameter in parameters]
        walk.document["optimizers"][path] = {"class": type(value).__name__, "shapes": shapes}
        # Equal gradients give equal state, unless the optimizer itself talks to other ranks.
        is_local = type(value).__module__.startswith("torch.optim.")
        if is_local and all(walk.writers.get(id(parameter)) is Writer.ANY_RANK for parameter in parameters):
            writer = Writer.ANY_RANK
        return walk.encode(value.state_dict(), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        stored = children_of(node) or {}
        if "state" not in stored or "param_groups" not in stored:
            walk.plan.misfit(path, "is an optimizer here, and not in the checkpoint")
            return
        for problem in _misfits(value, stored["param_groups"], walk.document["optimizers"].get(path)):
            walk.plan.misfit(path, problem)
        state = {
            key: walk.make(item, child_path(path, key)) for key, item in stored.items() if key != "state"
        }
        state["state"], parameters = {}, _parameters_of(value)
        for index, entry in (children_of(stored["state"]) or {}).items():
            parameter = parameters[index] if type(index) is int and index < len(parameters) else None
            state["state"][index] = walk.make(entry, f"{path}.state.{index}", parameter=parameter)
        walk.plan.calls.append(Call(path, functools.partial(_load, value), state, value.state_dict))

    def contents(self, value: Value) -> Iterable[Value]:
        return list(value.state.values())

    def arrays_to_come(self, value: Value) -> Iterable[Array]:
        if any(value.state.values()):
            return
        for group in value.param_groups:
            moments = 2 if "betas" in group else 1 if group.get("momentum") else 0
            yield from moments * [parameter for parameter in group["params"] if parameter.requires_grad]


def _parameters_of(optimizer: Value) -> list[Array]:
    """Returns the parameters in the order that numbers them in the optimizer's state_dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _misfits(optimizer: Value, groups: Node, facts: Node) -> Iterable[str]:
    """An optimizer would take another's state without a word, and fail at its next step."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    stored_sizes = [len((children_of(group) or {})["params"]) for group in groups]
    if sizes != stored_sizes:
        yield f"has groups of {sizes} parameters here, and of {stored_sizes} in the checkpoint"
        return
    if facts is None:  # saved as a plain state_dict
        return
    if facts["class"] != type(optimizer).__name__:
        yield f"is {type(optimizer).__name__} here, and {facts['class']} in the checkpoint"
    for i, (parameter, shape) in enumerate(zip(_parameters_of(optimizer), facts["shapes"], strict=True)):
        if list(parameter.shape) != shape:
            yield f"has {list(parameter.shape)} as parameter {i} here, and {shape} in the checkpoint"


def _load(optimizer: Value, state: Value) -> None:
    optimizer.load_state_dict(state)
    # That call casts the state to each parameter's type, which would round float32
    # moments of bfloat16 weights.
    for index, parameter in enumerate(_parameters_of(optimizer)):
        loaded = optimizer.state.get(parameter, {})
        for key, stored in state["state"].get(index, {}).items():
            if can_be_weight(stored) and can_be_weight(loaded.get(key)) and loaded[key].dtype != stored.dtype:
                loaded[key] = stored.to(loaded[key].device)


KIND = OptimizerKind()

"""Which parameters an optimizer holds, and in which order. Its state_dict only numbers them."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only  # private: it has no public form

from ..._errors import IncompatibleError
from ..values import Value
from .model import parameters_by_name


class Groups:
    """Make it before training, or a load, has changed the optimizer."""

    def __init__(self, model: nn.Module, optimizer: Value) -> None:
        self._model = model
        self._at_start = {name for names in self._names(optimizer) for name in names}
        self._count_at_start = len(optimizer.param_groups)
        self._loaded: list[dict[str, Value]] = []
        self._set_aside: dict[Value, Value] = {}

    def describe(self, optimizer: Value) -> dict[str, Value]:
        names = self._names(optimizer)
        return {
            "class": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            "groups": names,
            "dropped": sorted(self._at_start.difference(*names)),
            "outside_the_model": self._outside_the_model(optimizer),
        }

    def lacking(self, optimizer: Value, stored: dict[str, Value]) -> list[str]:
        """Names the parameters that were described and are not here. A hook may yet make them."""
        known = parameters_by_name(self._model) | self._outside_the_model(optimizer)
        return [name for names in stored["groups"] for name in names if name not in known]

    def arrange(self, optimizer: Value, stored: dict[str, Value], path: str) -> None:
        """Gives the optimizer the groups that were described, so that its state can load by position."""
        live, outside = self.describe(optimizer), self._outside_the_model(optimizer)
        if live["class"] != stored["class"]:
            raise IncompatibleError(
                f"{path} is {live['class']} here, and {stored['class']} in the checkpoint"
            )
        known = parameters_by_name(self._model) | outside
        held = {name for names in stored["groups"] for name in names}
        if lacking := self.lacking(optimizer, stored):
            raise IncompatibleError(f"{path} had {lacking[0]}, which is not here: make it before training")
        if added := sorted(self._at_start - held - set(stored["dropped"])):
            raise IncompatibleError(
                f"{path} has {added[0]} here, and not in the checkpoint: add it in a hook, or use a new root"
            )
        with torch.no_grad():
            for name, value in stored["outside_the_model"].items():
                outside[name].copy_(value)
        if live["groups"] == stored["groups"]:
            return
        wanted = [[known[name] for name in names] for names in stored["groups"]]
        del optimizer.param_groups[len(wanted) :]
        for group, parameters in zip(optimizer.param_groups, wanted, strict=False):
            group["params"] = parameters
        for names in stored["groups"][len(optimizer.param_groups) :]:
            has_names = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group({"params": [(n, known[n]) if has_names else known[n] for n in names]})

    def note_loaded(self, optimizer: Value, state: Value) -> None:
        """Call it after load_state_dict(state), which casts the state to each parameter's type."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            stored, live = state.get("state", {}).get(index), optimizer.state.get(parameter)
            for key in live.keys() & stored.keys() if isinstance(stored, dict) and live else ():
                if isinstance(stored[key], str) or _types(live[key]) != _types(stored[key]):
                    live[key] = _moved(stored[key], parameter.device)
        self._loaded = [_copy_group(group) for group in optimizer.param_groups]

    def rewind(self, optimizer: Value, count: int | None = None) -> None:
        """Leaves the first so many loaded groups, by default those that the script made itself.

        A hook that added the next ones can then run again.
        """
        count = self._count_at_start if count is None else count
        if not self._loaded:
            return
        if len(optimizer.param_groups) != count:
            optimizer.param_groups[:] = map(_copy_group, self._loaded[:count])
        optimizer.state.update(self._set_aside)
        later = (parameter for group in self._loaded[count:] for parameter in group["params"])
        self._set_aside = {p: optimizer.state.pop(p) for p in later if p in optimizer.state}

    def return_to_loaded(self, optimizer: Value) -> None:
        """Undoes rewind, and whatever hooks have done to the groups since the load."""
        if not self._loaded:
            return
        self.rewind(optimizer, len(self._loaded))
        for group, loaded in zip(optimizer.param_groups, self._loaded, strict=True):
            group.update(_copy_group(loaded))

    def _names(self, optimizer: Value) -> list[list[str]]:
        known = parameters_by_name(self._model) | self._outside_the_model(optimizer)
        names = {id(parameter): name for name, parameter in known.items()}
        return [[names[id(parameter)] for parameter in group["params"]] for group in optimizer.param_groups]

    def _outside_the_model(self, optimizer: Value) -> dict[str, Value]:
        inside = set(map(id, self._model.parameters()))
        outside = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in inside]
        return {f"parameter {i} outside the model": parameter for i, parameter in enumerate(outside)}


def _copy_group(group: dict[str, Value]) -> dict[str, Value]:
    return {key: list(value) if key == "params" else copy.copy(value) for key, value in group.items()}


def _types(value: Value) -> list[torch.dtype]:
    return [leaf.dtype for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _moved(value: Value, device: torch.device) -> Value:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


class Unaveraged:
    """The parameters that were frozen when DDP wrapped the model. Once unfrozen, they differ among ranks."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = {name for name, p in parameters_by_name(model).items() if not p.requires_grad}

    def capture(self, optimizers: list[Value]) -> dict[str, Value]:
        return {
            name: (parameter.detach(), [optimizer.state.get(parameter) for optimizer in optimizers])
            for name, parameter in parameters_by_name(self._model).items()
            if name in self._names
            and (parameter.requires_grad or any(parameter in o.state for o in optimizers))
        }

    def restore(self, optimizers: list[Value], stored: dict[str, Value]) -> None:
        """Call it once rank 0's state is loaded, which shows where each tensor belongs."""
        for name, parameter in parameters_by_name(self._model).items():
            if name not in stored:
                continue
            weights, states = stored[name]
            parameter.detach().copy_(weights)
            for optimizer, state in zip(optimizers, states, strict=False):
                for key, value in (state or {}).items():
                    live = optimizer.state[parameter]
                    live[key] = _moved(value, getattr(live.get(key), "device", parameter.device))

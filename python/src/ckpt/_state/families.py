"""An optimizer together with those that it wraps, and the names of their parameters."""

from .._arrays.lookup import derives_from
from .._arrays.torch import is_lazy
from .._arrays.view import Array
from .attributes import stateful_attributes
from .object_kind import Surveyed
from .values import Node, Value, child_path


def is_optimizer(value: Value) -> bool:
    return derives_from(type(value), "torch.optim", "Optimizer")


def is_zero_redundancy(cls: type) -> bool:
    return derives_from(cls, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def has_groups(value: Value) -> bool:
    """Is False for a wrapper that only shows the groups of others."""
    return is_optimizer(value) and isinstance(vars(value).get("param_groups"), list)


def parameters_of(optimizer: Value) -> list[Array]:
    """Returns the parameters in the order that numbers them in the optimizer's state_dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def members_of(value: Value, survey: Surveyed | None = None) -> dict[str, Value]:
    """Returns the optimizers that value is or wraps, by their paths below it.

    Those that the state holds by themselves are not value's to save.
    """
    members, seen, queue = {}, {id(value)}, [("", value)]
    for path, holder in queue:
        if has_groups(holder):
            members[path] = holder
        # What that one wraps depends on the rank, so its kind saves it in another way.
        for name, part in () if is_zero_redundancy(type(holder)) else stateful_attributes(holder):
            if (
                is_optimizer(part)
                and id(part) not in seen
                and not (survey and survey.is_saved_by_itself(part))
            ):
                seen.add(id(part))
                queue.append((child_path(path, name), part))
    return members


def optimizers_of(survey: Surveyed) -> dict[str, Value]:
    return {path: value for path, value in survey.objects.items() if has_groups(value)}


def shape_of(parameter: Array) -> list[int] | None:
    return None if is_lazy(parameter) else list(parameter.shape)


class Names:
    """A parameter is named by its path in the state. One that has none is named after its optimizer."""

    def __init__(self, survey: Surveyed, value: Value, path: str) -> None:
        self.members = members_of(value, survey)
        self.parameters: dict[str, Array] = {}
        # The names that say only where the parameter comes among those without a path.
        self.numbered: list[str] = []
        self._by_id: dict[int, str] = {}
        for group in (group for member in self.members.values() for group in member.param_groups):
            given = group.get("param_names") or [None] * len(group["params"])
            for parameter, given_name in zip(group["params"], given, strict=False):
                if id(parameter) not in self._by_id:
                    name = survey.path_of(parameter) or self._own_name(path, given_name)
                    self._by_id[id(parameter)], self.parameters[name] = name, parameter

    def _own_name(self, path: str, given: str | None) -> str:
        if given is not None and f"{path}.parameters.{given}" not in self.parameters:
            return f"{path}.parameters.{given}"
        self.numbered.append(f"{path}.parameters.#{len(self.numbered)}")
        return self.numbered[-1]

    def of(self, parameter: Array) -> str:
        return self._by_id[id(parameter)]

    def describe(self) -> Node:
        """Returns what an Arrangement needs."""
        return {
            "groups": {
                where: [
                    [self.of(parameter) for parameter in group["params"]] for group in member.param_groups
                ]
                for where, member in self.members.items()
            },
            "shapes": {name: shape_of(parameter) for name, parameter in self.parameters.items()},
        }

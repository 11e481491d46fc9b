"""What each array of a state is for, by which a save judges the values in it that are not finite."""

import re

from .._arrays.immutable import ImmutableKind
from .._arrays.lookup import derives_from
from .._arrays.registry import kind_of
from .._arrays.torch import address_of, count_not_finite
from .._arrays.view import Array, Role, View
from . import families
from .jax.roles import sort_arrays
from .object_kind import Surveyed

# By path, the parameters that held such values before they were trained.
Exemptions = dict[str, Role]

_NAMES_OPTIMIZER = re.compile(r"(opt|optim|optimizer)s?(_state(s|_dict)?)?")
_NAMES_WEIGHTS = re.compile(rf"(params|weights)s?(_state(_dict)?)?|{_NAMES_OPTIMIZER.pattern}")
# These hold buffers too, so there a tensor's own name has to tell.
_NAMES_MODEL = re.compile(r"(model|net)s?(_state(_dict)?)?|state_dict")
_NAMES_ONE_WEIGHT = re.compile(r".*(weight|bias|kernel|embed).*|[wb]_?\d*")
_STATISTICS = ("running_mean", "running_var", "_extra_state")


class Roles:
    """Goes by the live objects. Where a state holds only their state_dicts, it goes by the keys.

    exemptions is None if nothing has seen the parameters before they were trained.
    """

    def __init__(
        self, survey: Surveyed, exemptions: Exemptions | None, exempt_prefix: str = "gradients."
    ) -> None:
        self._exempt_prefix = exempt_prefix
        self._by_path: dict[str, Role] = {}
        self._by_address: dict[int, Role] = {}
        for path, parameter in _parameters(survey).items():
            may_be_mask = exemptions is None or not getattr(parameter, "requires_grad", True)
            role = self._by_path[path] = (exemptions or {}).get(
                path, Role.MODEL if may_be_mask else Role.WEIGHTS
            )
            self._by_address[address_of(parameter)] = role
        self._by_address.pop(0, None)
        trained, others = sort_arrays(survey)
        self._by_path |= dict.fromkeys(others, Role.OTHER)
        # An array that is in several places is stored once, and is weights if it is that in any.
        self._by_id = {
            id(array): exemptions.get(path, Role.WEIGHTS)
            if exemptions is not None and array.shape
            else Role.MODEL
            for path, array in trained.items()
        }
        self._by_path |= {path: self._by_id[id(array)] for path, array in trained.items()}
        self._optimizers = tuple(f"{path}." for path, v in survey.objects.items() if families.is_optimizer(v))
        # All of a module but its parameters is a buffer, or the like.
        self._by_key = {
            path: Role.OTHER
            for path, v in survey.objects.items()
            if derives_from(type(v), "torch.nn", "Module")
        }

    def of_immutable(self, path: str, whole: View) -> Role:
        known = self._by_id.get(id(whole.array))
        return self.of(path, whole) if known is None else known

    def of(self, path: str, view: View) -> Role:
        known = self._by_path.get(path, self._by_address.get(view.address))
        if known is not None:
            return known
        if path.startswith(self._exempt_prefix):
            return Role.EXEMPT
        key = path.partition(".")[0]
        if key not in self._by_key:
            self._by_key[key] = Role.WEIGHTS if _NAMES_OPTIMIZER.fullmatch(key) else guess_role(key)
        role = self._by_key[key]
        if role is Role.WEIGHTS or path.startswith(self._optimizers):
            return Role.WEIGHTS if view.form.shape else Role.MODEL  # a scalar may be a best loss so far
        return role if role is Role.OTHER else guess_role(path)


def guess_role(path: str) -> Role:
    """Goes by the names in the path alone."""
    names = path.lower().split(".")
    if path.endswith(_STATISTICS):
        return Role.OTHER
    if any(map(_NAMES_WEIGHTS.fullmatch, names)):
        return Role.MODEL
    if not any(map(_NAMES_MODEL.fullmatch, names)):
        return Role.OTHER
    return Role.MODEL if _NAMES_ONE_WEIGHT.fullmatch(names[-1]) else Role.UNSURE


def find_exemptions(survey: Surveyed, *, is_resumed: bool) -> Exemptions:
    """A parameter may be infinite by design, as a forbidden transition is. A run that has been going
    on with some NaNs in one, which it cannot be using, may go on too.
    """
    parameters = _parameters(survey)
    counts = dict(zip(parameters, count_not_finite(parameters.values()), strict=True))
    for path, array in sort_arrays(survey)[0].items():
        if array.shape and isinstance(kind := kind_of(array), ImmutableKind):
            counts[path] = kind.count_not_finite(array)
    exemptions = {}
    for path, (nans, infinities, values) in counts.items():
        if infinities and not nans:
            exemptions[path] = Role.MASKED
        elif is_resumed and 0 < nans < values:
            exemptions[path] = Role.OTHER
    return exemptions


def _parameters(survey: Surveyed) -> dict[str, Array]:
    found = {
        path: array
        for path, array in survey.arrays.items()
        if derives_from(type(array), "torch.nn", "Parameter")
        or path not in survey.loose_arrays
        or (getattr(array, "requires_grad", False) and array.is_leaf)
    }
    for path, optimizer in families.optimizers_of(survey).items():
        found |= families.Names(survey, optimizer, path).parameters
    return found

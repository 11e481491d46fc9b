"""What a run needs in order to go on, and no state_dict holds: pending gradients, and what is frozen."""

import functools
import sys
from collections.abc import Callable, Container, Iterator

from .._arrays.dtensor import is_dtensor
from .._arrays.lookup import derives_from
from .._arrays.torch import is_lazy
from .._arrays.view import Array
from . import adalora, families, unreduced
from .bending.entries import Follower
from .changes import FLAGS, Aspect, Changes
from .composites import SPARSE
from .families import optimizers_of
from .gradient_watch import LoopWatch, is_spent, is_zero
from .modules import submodules
from .object_kind import Filling, Saving, Surveyed, Writer
from .values import Value, tag_of
from .wrappers import plain_class


def parameters_of(survey: Surveyed, unfrozen: Container[str] = ()) -> dict[str, Array]:
    """Returns every tensor that has a gradient or may get one, once each, by its name."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    found = {
        id(array): (path, array)
        for path, array in reversed(survey.arrays.items())
        if isinstance(array, tensor)
        and array.is_leaf
        and (array.requires_grad or array.grad is not None or path in unfrozen)
    }
    for path, optimizer in optimizers_of(survey).items():
        for name, parameter in families.Names(survey, optimizer, path).parameters.items():
            found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def _gradient_path(name: str) -> str:
    return f"gradients.{name}.grad"


def encode_gradients(walk: Saving, loop: LoopWatch | None) -> None:
    """Of a gradient that the next step will clear, it records only that there is one."""
    optimizers = optimizers_of(walk.survey).values()
    optimizer_of = {id(p): optimizer for optimizer in optimizers for p in families.parameters_of(optimizer)}
    cleared = []
    for name, parameter in parameters_of(walk.survey).items():
        gradient = parameter.grad
        if gradient is None:
            continue
        # All ranks must agree on a DTensor, so its values cannot decide.
        if not (
            is_spent(parameter, optimizer_of.get(id(parameter)), loop)
            or (not is_dtensor(gradient) and is_zero(gradient))
        ):
            walk.encode_extra(gradient, _gradient_path(name), Writer.EACH_RANK)
        elif not gradient.is_sparse:
            cleared.append(name)
    if cleared:
        walk.document["cleared_gradients"] = cleared
    unreduced.encode(walk)


def encode_adalora(walk: Saving) -> None:
    for path, tuner in adalora.tuners_among(_modules_of(walk.survey)).items():
        walk.encode_extra(adalora.capture(tuner), f"adalora.{path}", Writer.EACH_RANK)


def _fill_adalora(walk: Filling) -> None:
    """The scores go by the stored names, so they do not follow a rename."""
    for path, tuner in adalora.tuners_among(_modules_of(walk.survey)).items():
        if not walk.bend.rename and (node := walk.extra(f"adalora.{path}")):
            captured = walk.make(node, f"adalora.{path}")
            walk.plan.last.append(functools.partial(adalora.restore, tuner, captured))


def fill(walk: Filling) -> None:
    parameters = parameters_of(walk.survey, walk.stored_changes.get("trainable", {}))
    _check_classes(walk)
    unreduced.fill(walk)
    _fill_adalora(walk)
    walk.plan.last += flag_setters(walk.survey, _merged_flags(walk))
    cleared = set(walk.document.get("cleared_gradients", ()))
    for name, parameter in parameters.items():
        path = _gradient_path(name)
        if node := walk.extra(path):
            may_grow = (
                is_lazy(parameter) or walk.has_changed("parameter", name) or walk.has_changed("form", name)
            )
            fits = walk.fits(parameter, node, any_type=True) or walk.converts(parameter, node)
            if not (may_grow or tag_of(node) == SPARSE or fits):
                walk.plan.misfit(path, "has another shape in the checkpoint", "resize")
            if (gradient := Follower(walk, parameter, name).make(node, path)) is not None:
                walk.plan.last.append(functools.partial(_set_gradient, parameter, gradient))
        elif name in cleared:
            walk.plan.last.append(functools.partial(_zero_gradient, parameter))
        elif parameter.grad is not None:
            walk.plan.last.append(functools.partial(setattr, parameter, "grad", None))


def _set_gradient(parameter: Array, gradient: Array) -> None:
    old = parameter.grad
    if old is None or old.is_sparse or gradient.is_sparse or old.dtype != gradient.dtype:
        parameter.grad = gradient
    else:
        old.detach().copy_(gradient)  # a CUDA graph or DDP's bucket may have its address


def _zero_gradient(parameter: Array) -> None:
    """An optimizer passes over a parameter with no gradient, and not over one whose gradient is zero."""
    if parameter.grad is not None:
        parameter.grad.detach().zero_()
    elif getattr(parameter, "grad_dtype", parameter.dtype) in (None, parameter.dtype):
        parameter.grad = sys.modules["torch"].zeros_like(parameter)


def _check_classes(walk: Filling) -> None:
    """A scheduler would take the state of another sort, and a layer may have none to tell it by."""
    wanted = walk.live_changes.get("class", {}) | walk.stored_changes.get("class", {})
    live = dict(_modules_of(walk.survey)) | walk.survey.objects if wanted else {}
    for path, name in wanted.items():
        if path in live and plain_class(live[path]) != name:
            problem = (
                f"is {plain_class(live[path])} here, and {name} in the checkpoint, since training replaces it"
            )
            walk.plan.misfit(path, f"{problem}; put one there before the load")


def _merged_flags(walk: Filling) -> Changes:
    return {flag: walk.live_changes.get(flag, {}) | walk.stored_changes.get(flag, {}) for flag in FLAGS}


def flag_setters(survey: Surveyed, changes: Changes) -> list[Callable[[], object]]:
    """Returns what repeats those changes of flags. The others stay as the script has set them."""
    setters: list[Callable[[], object]] = []
    for path, is_trainable in changes.get("trainable", {}).items():
        parameter = survey.arrays.get(path)
        if getattr(parameter, "is_leaf", False):
            setters.append(functools.partial(setattr, parameter, "requires_grad", is_trainable))
    modes = changes.get("training", {})
    for path, module in _modules_of(survey) if modes else ():
        if path in modes:
            setters.append(functools.partial(setattr, module, "training", modes[path]))
    return setters


def flag_holders(survey: Surveyed, changes: Changes) -> dict[tuple[Aspect, str], int]:
    """Returns the ID of the parameter or the module that each of those changes of flags is about."""
    holders: dict[Aspect, dict[str, Value]] = {"trainable": survey.arrays}
    holders["training"] = dict(_modules_of(survey)) if changes.get("training") else {}
    return {
        (flag, path): id(holders[flag][path])
        for flag in FLAGS
        for path in changes.get(flag, {})
        if path in holders[flag]
    }


def _modules_of(survey: Surveyed) -> Iterator[tuple[str, Value]]:
    for path, value in survey.objects.items():
        if derives_from(type(value), "torch.nn", "Module"):
            yield from submodules(value, path)

"""Tells the gradients that a later step will use from those that it will clear.

A gradient is stored unless there is evidence that it is spent. So what escapes this watch
makes a checkpoint larger, and does not make a resume wrong.
"""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .._arrays.view import Array
from .families import parameters_of
from .values import Value

# Attributes of a gradient. Weak references would do, but PyTorch cannot swap a tensor that has one.
_APPLIED = "_ckpt_applied"  # its version when an optimizer stepped
_PROBED = "_ckpt_probed"
_PROBES = 2  # how many steps' ends are followed into the next step

# These outlive a Saver, since a trainer may make one for each save.
_watched: "weakref.WeakSet[Value]" = weakref.WeakSet()  # optimizers
_loops: "weakref.WeakSet[LoopWatch]" = weakref.WeakSet()


def watch(optimizers: list[Value]) -> None:
    """From now on all optimizers are seen to step. No step so far has used the gradients of those given."""
    if "torch" in sys.modules:
        _install_hook()
    _watched.update(optimizers)


@functools.cache
def _install_hook() -> None:
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Value, *_: object) -> None:
    if sys.modules["torch"].compiler.is_compiling():
        return
    _watched.add(optimizer)
    parameters = parameters_of(optimizer)
    for gradient in (parameter.grad for parameter in parameters):
        if gradient is not None:
            setattr(gradient, _APPLIED, _version(gradient))
    for loop in list(_loops):
        loop.stepped.update(map(id, parameters))


def is_spent(parameter: Array, optimizer: Value | None, loop: "LoopWatch | None") -> bool:
    gradient = parameter.grad
    if optimizer is not None and optimizer not in _watched:
        # It was trained before ckpt was first used, so this is a save after training.
        return any(getattr(optimizer, "state", {}).values())
    is_applied = getattr(gradient, _APPLIED, None) == _version(gradient)
    if loop is None or not loop.knows(parameter):
        return is_applied
    is_settled = is_applied or id(parameter) in loop.stepped or (optimizer is None and loop.is_settled)
    return is_settled and loop.clears(parameter, is_applied)


class LoopWatch:
    """Finds out, in a loop's first steps, whose gradients are cleared once the weights are updated."""

    def __init__(self, parameters: list[Array], optimizers: list[Value]) -> None:
        self.stepped: set[int] = set()  # the parameters that optimizers have updated in this step
        self._by_id = {id(parameter): parameter for parameter in parameters}
        self._optimizers = optimizers
        self._is_cleared: dict[int, bool] = {}
        self._zeroed: set[int] = set()  # by an optimizer's zero_grad, in the first step
        self._probes_left = _PROBES
        self._probed: dict[int, Any] = {}  # the hooks' handles
        self._is_first_step = True
        self._shadowed: list[Value] = []
        _loops.add(self)

    @property
    def is_settled(self) -> bool:
        """Is False in the middle of an accumulation."""
        return bool(self.stepped) or not self._optimizers

    def knows(self, parameter: Array) -> bool:
        key = id(parameter)
        return key in self._is_cleared or (self._probes_left > 0 and key in self._by_id)

    def clears(self, parameter: Array, is_applied: bool) -> bool:
        return self._is_cleared.get(id(parameter), is_applied and id(parameter) in self._zeroed)

    def begin_step(self) -> None:
        if self._is_first_step:
            self._is_first_step = False
            self._listen_for_zero_grad()
        elif self._probes_left and self.is_settled:
            self._probes_left -= 1
            self._probe()
        self.stepped.clear()

    def end_step(self) -> None:
        """Call it before the step is saved, and also if the step fails."""
        while self._shadowed:
            del self._shadowed.pop().zero_grad
        for key, handle in self._probed.items():
            handle.remove()
            if not hasattr(self._by_id[key].grad, _PROBED):  # as under FSDP, where the hook never runs
                self._is_cleared.setdefault(key, True)
        self._probed = {}

    def _listen_for_zero_grad(self) -> None:
        """The first step has no gradient to probe, and may be saved all the same."""
        for optimizer in self._optimizers:
            if type(optimizer).__module__.startswith("torch.optim") and "zero_grad" not in vars(optimizer):
                optimizer.zero_grad = functools.partial(self._zero_grad, optimizer)
                self._shadowed.append(optimizer)

    def _zero_grad(self, optimizer: Value, *args: object, **options: object) -> None:
        type(optimizer).zero_grad(optimizer, *args, **options)
        if not sys.modules["torch"].compiler.is_compiling():
            self._zeroed.update(map(id, parameters_of(optimizer)))

    def _probe(self) -> None:
        optimized = {
            id(parameter) for optimizer in self._optimizers for parameter in parameters_of(optimizer)
        }
        for key, parameter in self._by_id.items():
            is_due = key in self.stepped or key not in optimized
            if is_due and parameter.requires_grad and parameter.grad is not None:
                setattr(parameter.grad, _PROBED, True)
                self._probed[key] = parameter.register_hook(self._first_backward_hook(parameter))

    def _first_backward_hook(self, parameter: Array) -> Callable[[Array], None]:
        torch, has_run = sys.modules["torch"], False

        def hook(_: Array) -> None:
            nonlocal has_run
            if not has_run and not (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
                is_cleared = parameter.grad is None or is_zero(parameter.grad)
                self._is_cleared[id(parameter)] = is_cleared and self._is_cleared.get(id(parameter), True)
            has_run = True

        torch.utils.hooks.unserializable_hook(hook)
        return hook


def is_zero(gradient: Array) -> bool:
    """Looks only at this rank's part."""
    local = _local(gradient)
    return not (local.coalesce().values() if local.is_sparse else local).any()


def _local(tensor: Array) -> Array:
    return getattr(tensor, "_local_tensor", tensor)  # private: to_local would go through autograd


def _version(tensor: Array) -> tuple[int, int]:
    return tensor._version, _local(tensor)._version  # private: the only sign of a write in place

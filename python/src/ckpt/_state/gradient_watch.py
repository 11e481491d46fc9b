"""Tells the gradients that a later step will use from those that it will clear.

A gradient is stored unless there is evidence that it is spent. So whatever escapes
this watch makes a checkpoint larger, and never makes a resume wrong.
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


class GradientWatch:
    """Sees every optimizer's steps. In a loop it also sees what the next step does with a gradient."""

    def __init__(self) -> None:
        self._stop: Callable[[], object] | None = None
        self._loop: _LoopWatch | None = None

    def start(self) -> None:
        if self._stop is None and "torch" in sys.modules:
            after_step = weakref.WeakMethod(self._after_optimizer_step)

            def hook(optimizer: Value, *_: object) -> None:
                if not sys.modules["torch"].compiler.is_compiling() and (method := after_step()):
                    method(optimizer)

            handle = importlib.import_module("torch.optim.optimizer").register_optimizer_step_post_hook(hook)
            self._stop = weakref.finalize(self, handle.remove)

    def stop(self) -> None:
        self.end_loop()
        if self._stop:
            self._stop()
        self._stop = None

    def _after_optimizer_step(self, optimizer: Value) -> None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None:
                    setattr(gradient, _APPLIED, _version(gradient))
            if self._loop:
                self._loop.stepped.update(map(id, group["params"]))

    def begin_loop(self, parameters: list[Array], optimizers: list[Value]) -> None:
        self.end_loop()
        self._loop = _LoopWatch(parameters, optimizers)

    def end_step(self) -> None:
        """Call it before the step is saved."""
        if self._loop:
            self._loop.end_step()

    def begin_step(self) -> None:
        if self._loop:
            self._loop.begin_step()

    def end_loop(self) -> None:
        if self._loop:
            self._loop.end_step()
        self._loop = None

    def has_stepped(self, parameter: Array) -> bool:
        """Reports whether its optimizer has stepped in this step of the loop."""
        return self._loop is not None and id(parameter) in self._loop.stepped

    def is_spent(self, parameter: Array, *, has_optimizer: bool) -> bool:
        gradient, loop = parameter.grad, self._loop
        is_applied = getattr(gradient, _APPLIED, None) == _version(gradient)
        if loop is None or not loop.knows(parameter):
            return is_applied
        is_settled = is_applied or id(parameter) in loop.stepped or (not has_optimizer and loop.is_settled)
        return is_settled and loop.clears(parameter, is_applied)


class _LoopWatch:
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
        optimized = {id(p) for optimizer in self._optimizers for p in parameters_of(optimizer)}
        for key, parameter in self._by_id.items():
            if (
                parameter.grad is not None
                and parameter.requires_grad
                and (key in self.stepped or key not in optimized)
            ):
                setattr(parameter.grad, _PROBED, True)
                self._probed[key] = parameter.register_hook(self._first_backward_hook(parameter))

    def _first_backward_hook(self, parameter: Array) -> Callable[[Array], None]:
        torch, has_run = sys.modules["torch"], False

        def hook(_: Array) -> None:
            nonlocal has_run
            gradient = parameter.grad
            if not has_run and not (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
                is_cleared = gradient is None or is_zero(gradient)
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

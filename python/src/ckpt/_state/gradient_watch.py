"""Tells the gradients that a later step will use from those that it will clear.

A gradient is stored unless there is evidence that it is spent. So what escapes this watch
makes a checkpoint larger, and does not make a resume wrong.
"""

import collections
import functools
import importlib
import sys
import weakref
from typing import Any, NamedTuple

from .._arrays.view import Array
from .families import parameters_of
from .values import Value

# Attributes of a gradient. Weak references would do, but PyTorch cannot swap a tensor that has one.
_APPLIED = "_ckpt_applied"  # its version when an optimizer stepped
_PROBED = "_ckpt_probed"
_PROBES, _TRIES = 2, 16  # how often a case is to be seen, and how often it is looked for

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
        loop.note_optimizer_step(parameters)


def is_spent(parameter: Array, optimizer: Value | None, loop: "LoopWatch | None") -> bool:
    if optimizer is not None and optimizer not in _watched:
        # It was trained before ckpt was first used, so this is a save after training.
        return any(getattr(optimizer, "state", {}).values())
    return loop.is_cleared(parameter) if loop and loop.knows(parameter) else _is_applied(parameter.grad)


def _is_applied(gradient: Array) -> bool:
    return bool(getattr(gradient, _APPLIED, None) == _version(gradient))


class _Case(NamedTuple):
    """How a parameter's gradient stands at a step's end."""

    parameter: int
    has_stepped: bool
    is_applied: bool


class LoopWatch:
    """Follows gradients from a step's end into the next step, to learn in which cases that clears them."""

    def __init__(self, parameters: list[Array], optimizers: list[Value]) -> None:
        self.stepped: set[int] = set()  # the parameters that optimizers have updated in this step
        self._by_id = {id(parameter): parameter for parameter in parameters}
        self._optimizers = optimizers
        self._optimized = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
        self._zeroed: set[int] = set()  # by an optimizer's zero_grad, in the first step
        self._cleared: collections.Counter[_Case] = collections.Counter()
        self._tries: collections.Counter[_Case] = collections.Counter()
        self._used: set[_Case] = set()
        self._probed: dict[int, _Case] = {}  # until it is known what this step does with each
        self._hooks: list[Any] = []
        self._is_first_step = True
        self._shadowed: list[Value] = []
        _loops.add(self)

    def knows(self, parameter: Array) -> bool:
        return id(parameter) in self._by_id

    def is_cleared(self, parameter: Array) -> bool:
        case = self._case_of(parameter)
        if case is None or case in self._used:
            return False
        return case in self._cleared or (
            case.has_stepped and case.is_applied and id(parameter) in self._zeroed
        )

    def _case_of(self, parameter: Array) -> _Case | None:
        """Returns None in the middle of an accumulation."""
        key, is_applied = id(parameter), _is_applied(parameter.grad)
        is_bystander = key not in self._optimized and (self.stepped or not self._optimizers)
        is_settled = is_applied or key in self.stepped or is_bystander
        return _Case(key, key in self.stepped, is_applied) if is_settled else None

    def begin_step(self) -> None:
        if self._is_first_step:
            self._is_first_step = False
            self._listen_for_zero_grad()
        else:
            self._probe()
        self.stepped.clear()

    def note_optimizer_step(self, parameters: list[Array]) -> None:
        self.stepped.update(map(id, parameters))
        for parameter in parameters if self._probed else ():
            if hasattr(parameter.grad, _PROBED):  # no backward pass has come first
                self._look_at(parameter)

    def end_step(self) -> None:
        """Call it before the step is saved, and also if the step fails."""
        while self._shadowed:
            del self._shadowed.pop().zero_grad
        while self._hooks:
            self._hooks.pop().remove()
        # Under FSDP the hooks never run, but a new gradient shows that the old one was cleared.
        self._cleared.update(
            case for key, case in self._probed.items() if not hasattr(self._by_id[key].grad, _PROBED)
        )
        self._probed = {}

    def _listen_for_zero_grad(self) -> None:
        """The first step has no gradient to probe, and may be saved all the same."""
        for optimizer in self._optimizers:
            if type(optimizer).__module__.startswith("torch.optim") and "zero_grad" not in vars(optimizer):
                listener = functools.partial(self._zero_grad, optimizer)
                # Accelerate looks at its signature.
                optimizer.zero_grad = functools.update_wrapper(listener, optimizer.zero_grad)
                self._shadowed.append(optimizer)

    def _zero_grad(self, optimizer: Value, *args: object, **options: object) -> None:
        type(optimizer).zero_grad(optimizer, *args, **options)
        if not sys.modules["torch"].compiler.is_compiling():
            self._zeroed.update(map(id, parameters_of(optimizer)))

    def _probe(self) -> None:
        for key, parameter in self._by_id.items():
            case = (
                self._case_of(parameter) if parameter.requires_grad and parameter.grad is not None else None
            )
            if case and self._is_in_doubt(case):
                self._tries[case] += 1
                self._probed[key] = case
                setattr(parameter.grad, _PROBED, True)
                hook = functools.partial(self._look_at, parameter)
                self._hooks.append(
                    parameter.register_hook(sys.modules["torch"].utils.hooks.unserializable_hook(hook))
                )

    def _is_in_doubt(self, case: _Case) -> bool:
        """A gradient that came after its optimizer's step may be waste now, and be used in a later phase."""
        is_late = case.has_stepped and not case.is_applied
        return case not in self._used and (
            is_late or (self._cleared[case] < _PROBES and self._tries[case] < _TRIES)
        )

    def _look_at(self, parameter: Array, *_: object) -> None:
        """Runs before the old gradient is added to, or once it has been applied."""
        if parameter.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing():
            return
        case = self._probed.pop(id(parameter), None)
        if case and (parameter.grad is None or is_zero(parameter.grad)):
            self._cleared[case] += 1
        elif case:
            self._used.add(case)


def is_zero(gradient: Array) -> bool:
    """Looks only at this rank's part."""
    local = _local(gradient)
    return not (local.coalesce().values() if local.is_sparse else local).any()


def _local(tensor: Array) -> Array:
    return getattr(tensor, "_local_tensor", tensor)  # private: to_local would go through autograd


def _version(tensor: Array) -> tuple[int, int]:
    return tensor._version, _local(tensor)._version  # private: the only sign of a write in place

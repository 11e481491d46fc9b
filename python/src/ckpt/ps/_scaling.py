"""Makes a table's gradients follow a GradScaler, as those of an optimizer's parameters do.

A scaler has no hooks, and knows only optimizers. So three of its methods are wrapped: scale tells
which backward passes are scaled, _unscale_grads_ learns of an overflow in a table's gradients, and
update pushes or drops them. A scaler whose backward passes reach no table works as before.

An overflow in a table's gradients alone also skips the step and lowers the scale. Other ranks learn of
it one step later, and all skip that step.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from .._errors import UsageError
from ._link import Link
from ._tables import Sparse

NO_BACKWARD = -1


@dataclass
class Step:
    """What has happened under one scaler since its last update."""

    backward_passes: set[int] = field(default_factory=set)
    pushes: list[tuple[Sparse, torch.Tensor, torch.Tensor]] = field(default_factory=list)
    has_overflowed: bool = False
    # The step before overflowed in this rank's tables alone, and the other ranks have yet to learn of it.
    must_overflow: bool = False

    def hold(self, table: Sparse, keys: torch.Tensor, rows: torch.Tensor) -> None:
        self.pushes.append((table, keys.to("cpu", copy=True), rows.cpu()))
        self.has_overflowed |= not self.pushes[-1][2].isfinite().all()


_steps: "weakref.WeakKeyDictionary[GradScaler, Step]" = weakref.WeakKeyDictionary()
_wrapped: "weakref.WeakSet[type]" = weakref.WeakSet()


def current_backward() -> int:
    return int(torch._C._current_graph_task_id())


def find_scaled_step(is_recomputed: bool) -> tuple[Step, float] | None:
    """Returns the step and the scale of the running backward pass, if that is scaled.

    Reentrant checkpointing recomputes a forward pass, and gives it a backward pass of its own.
    """
    for scaler, step in list(_steps.items()):
        if current_backward() in step.backward_passes or (is_recomputed and step.backward_passes):
            return step, scaler.get_scale()
    return None


def check_is_not_scaled() -> None:
    """Refuses a backward pass that may carry on from a scaled one, as across a detach or in GradCache."""
    if any(step.backward_passes for step in list(_steps.values())):
        raise UsageError(
            "a second backward pass has reached an Embedding after a GradScaler's, so there is no "
            "telling whether its gradients are scaled: join the two passes, or run this one with "
            "unscaled gradients after scaler.update()"
        )


def check_nothing_is_held(link: Link) -> None:
    for step in list(_steps.values()):
        if any(table.link is link for table, _, _ in step.pushes):
            raise UsageError(
                "an Embedding's gradients are waiting for the GradScaler, and no checkpoint would "
                "hold them: call scaler.update() before the step ends"
            )


def drop_held(link: Link) -> None:
    for step in list(_steps.values()):
        if any(table.link is link for table, _, _ in step.pushes):
            step.pushes = [push for push in step.pushes if push[0].link is not link]
            step.has_overflowed = not all(rows.isfinite().all() for _, _, rows in step.pushes)


def watch_scalers(kind: type = GradScaler) -> None:
    """Wraps the methods of a class and of all its subclasses, once each."""
    if kind not in _wrapped:
        _wrapped.add(kind)
        for name, wrapper in (("scale", _scale), ("_unscale_grads_", _unscale), ("update", _update)):
            if name in vars(kind):
                setattr(kind, name, _wrap(vars(kind)[name], wrapper))
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


def _wrap(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(scaler: GradScaler, *args: object, **kwargs: object) -> object:
        call = functools.partial(method, scaler, *args, **kwargs)
        return wrapper(scaler, call) if scaler.is_enabled() else call()

    return wrapped


def _scale(scaler: GradScaler, call: Callable[[], object]) -> object:
    def begin_backward(gradient: torch.Tensor) -> torch.Tensor:
        step = _steps.setdefault(scaler, Step())
        step.backward_passes.add(current_backward())
        return gradient * torch.inf if step.must_overflow else gradient

    def mark(scaled: Any) -> object:  # noqa: ANN401
        if not isinstance(scaled, torch.Tensor):
            marked = map(mark, scaled)
            return type(scaled)(marked) if isinstance(scaled, (list, tuple)) else marked
        if scaled.requires_grad:
            scaled.register_hook(begin_backward)  # type: ignore[no-untyped-call]
        return scaled

    return mark(call())


def _unscale(scaler: GradScaler, call: Callable[[], dict[torch.device, torch.Tensor]]) -> object:
    overflows = call()
    # A rank that skipped a step alone would part from its replicas.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    if is_alone and _steps.get(scaler, Step()).has_overflowed:
        for overflow in overflows.values():
            overflow.fill_(1)
    return overflows


def _update(scaler: GradScaler, call: Callable[[], None]) -> None:
    step = _steps.pop(scaler, Step())
    is_skipped = bool(step.pushes) and any(
        overflow.item()
        for optimizer in scaler._per_optimizer_states.values()
        for overflow in optimizer["found_inf_per_device"].values()
    )
    call()
    if is_skipped:
        return
    if step.has_overflowed:
        _steps[scaler] = Step(must_overflow=True)
        return
    for table, keys, rows in step.pushes:
        table.push(keys, rows)

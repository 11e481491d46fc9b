"""The order in which DDP adds up gradients.

DDP sorts its gradients into new buckets after its first backward pass. On three ranks or more,
the rounding of a sum depends on its place there. So a restarted run would round its first step
otherwise than the unbroken run did, unless the load brings those buckets back.

DDP has no public way to its buckets, so most members used here are private.
"""

import functools
import sys
import weakref
from collections.abc import Iterator

from .._arrays.view import Array
from . import wrappers
from .object_kind import Filling, Saving, Surveyed
from .values import Value

# Asking DDP allocates a copy of the gradients, and the answer never changes.
_orders: "weakref.WeakKeyDictionary[Value, list[Array]]" = weakref.WeakKeyDictionary()


def _with_buckets(survey: Surveyed) -> Iterator[tuple[str, Value]]:
    for path, value in survey.objects.items():
        for ddp in filter(wrappers.is_ddp, wrappers.layers(value)):
            if ddp.process_group.size() > 2 and not (ddp.find_unused_parameters or ddp.static_graph):
                yield path, ddp


def _rebuild(ddp: Value) -> bool:
    """Does what the next forward pass would, and reports whether DDP has its final buckets."""
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets() or ddp._has_rebuilt_buckets
    return bool(ddp._has_rebuilt_buckets)


def settle(survey: Surveyed) -> None:
    """Lets a save after the first backward pass see the buckets of the second. It is collective."""
    for _, ddp in _with_buckets(survey):
        _rebuild(ddp)


def encode(walk: Saving) -> None:
    for path, ddp in _with_buckets(walk.survey):
        if ddp._has_rebuilt_buckets:
            if ddp not in _orders:
                _orders[ddp] = [
                    p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()
                ]
            walk.document.setdefault("buckets", {})[path] = list(map(walk.survey.path_of, _orders[ddp]))


def fill(walk: Filling) -> None:
    """Is for a load on all the ranks that saved."""
    for path, ddp in _with_buckets(walk.survey):
        order = [walk.survey.arrays.get(name) for name in walk.document.get("buckets", {}).get(path, ())]
        if order and _can_replay(ddp, order):
            walk.plan.last.append(functools.partial(_replay, ddp, order))


def _can_replay(ddp: Value, order: list[Array]) -> bool:
    """A hook must not see a backward pass that the unbroken run never made."""
    reduced = {id(p) for p in ddp._module_parameters if p.requires_grad}
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks", "_in_backward_optimizers")
    stateful = [
        hook for hook, _ in ddp._comm_hooks if not getattr(hook, "__module__", "").endswith("default_hooks")
    ]
    return (
        reduced == set(map(id, order))
        and not stateful
        and ddp.mixed_precision is None
        and not any(getattr(parameter, name, None) for parameter in order for name in hooks)
        and not any(getattr(module, "sparse", False) is True for module in ddp.modules())
    )


def _replay(ddp: Value, order: list[Array]) -> None:
    """Shows DDP a backward pass of zeros, in the stored order."""
    torch = sys.modules["torch"]
    if _rebuild(ddp):
        return
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for parameter in order:
        parameter.backward(torch.zeros_like(parameter))
    for parameter in order:
        parameter.grad = None
    _rebuild(ddp)

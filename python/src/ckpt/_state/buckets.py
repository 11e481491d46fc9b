"""The order in which DDP adds up gradients.

DDP sorts its gradients into buckets anew after its first backward pass. On three ranks or more,
a sum's rounding depends on the gradient's place there. So a restarted run would round its
first step otherwise than the unbroken one did, unless the load brings the buckets back.
All of this is private to DDP, which has no public way to its buckets.
"""

import sys
from collections.abc import Iterator

from .._errors import log
from . import wrappers
from .object_kind import Filling, Saving, Surveyed
from .values import Value


def _with_buckets(survey: Surveyed) -> Iterator[tuple[str, Value]]:
    """A hook may keep count of the passes, and the other two settings leave the buckets to other rules."""
    for path, value in survey.objects.items():
        for ddp in filter(wrappers.is_ddp, wrappers.layers(value)):
            is_plain = not (ddp.find_unused_parameters or ddp.static_graph or ddp._comm_hooks)
            if is_plain and ddp.process_group.size() > 2:
                yield path, ddp


def settle(survey: Surveyed) -> None:
    """Does now what the next forward pass would, so that a save can see the result. It is collective."""
    for _, ddp in _with_buckets(survey):
        if ddp.reducer._rebuild_buckets():
            ddp._has_rebuilt_buckets = True


def encode(walk: Saving) -> None:
    for path, ddp in _with_buckets(walk.survey):
        if ddp._has_rebuilt_buckets:
            buckets = ddp.reducer._get_zeros_like_grad_buckets() if False else None
            walk.document.setdefault("buckets", {})[path] = buckets

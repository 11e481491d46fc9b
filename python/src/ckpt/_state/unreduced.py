"""The gradients that FSDP2 holds back while set_requires_gradient_sync is off. Each rank has whole ones.

FSDP2 has no public way to them, so most members used here are private.
"""

import functools
from collections.abc import Iterator

from .._arrays.lookup import derives_from
from .._arrays.view import Array
from . import wrappers
from .modules import submodules
from .object_kind import Filling, Saving, Surveyed, Writer
from .values import Value


def _records(survey: Surveyed) -> Iterator[tuple[str, Value]]:
    """Yields FSDP's record of each parameter, with the path for its gradient."""
    seen = set()
    for path, value in survey.objects.items():
        modules = list(submodules(value, path)) if derives_from(type(value), "torch.nn", "Module") else []
        paths = {id(module): prefix for prefix, module in reversed(modules)}
        for record in (r for _, each in modules for g in wrappers.fsdp_groups(each) for r in g.fsdp_params):
            place = record._module_info
            if id(record) not in seen and id(place.module) in paths:
                seen.add(id(record))
                yield f"gradients.{paths[id(place.module)]}.{place.param_name}.unreduced.grad", record


def encode(walk: Saving) -> None:
    for path, record in _records(walk.survey):
        if (gradient := wrappers.unreduced_gradient(record)) is not None:
            walk.encode_extra(gradient, path, Writer.EACH_RANK)


def fill(walk: Filling) -> None:
    wanted = {path for path in walk.document.get("extras", {}) if path.endswith(".unreduced.grad")}
    for path, record in _records(walk.survey):
        node = walk.extra(path)
        wanted.discard(path)
        if node and not walk.fits(record.sharded_param, node, any_type=True):
            walk.plan.misfit(path, "has another shape in the checkpoint")
        walk.plan.last.append(functools.partial(_put, record, node and walk.make(node, path)))
    for path in sorted(wanted)[:1]:
        if any(path.startswith(f"gradients.{module}.") for module in walk.survey.objects):
            walk.plan.note_unexpected(path, "was held back by FSDP2, which does not shard that weight here")


def _put(record: Value, gradient: Array | None) -> None:
    """The next backward pass adds to it, and the one that synchronizes reduces the sum."""
    record.unsharded_accumulated_grad = None if gradient is None else gradient.to(record.device)
    if hasattr(record, "_unsharded_param"):
        record._unsharded_param.grad = None

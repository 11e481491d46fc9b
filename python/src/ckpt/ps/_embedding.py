"""A sparse table as a module."""

from typing import Any

import torch

from .._errors import UsageError
from . import _scaling
from ._tables import Sparse

_COUNTS = 3  # slot, show and click, which start a pushed row


class Embedding(torch.nn.Module):
    """Looks keys up in a sparse table. Its forward pulls, and its backward pushes.

    It has no parameters: the servers hold the rows and their optimizer. Each key gives the
    table's dim values, and with_weight puts the row's scalar weight before them.

    Gradients are multiplied by gradient_scale. The AdaGrad rules expect the gradient of each
    example's own loss, so give the batch size if the loss is a mean.

    Under a GradScaler they are unscaled, and pushed by its update unless it has skipped the step.
    """

    def __init__(self, table: Sparse, *, with_weight: bool = False, gradient_scale: float = 1.0) -> None:
        super().__init__()
        if table.is_geo:
            raise UsageError(f"table {table.name!r} is in geo mode, which takes differences and no gradients")
        self.table = table
        self.embedding_dim = table.dim + with_weight
        self.gradient_scale = gradient_scale

    def forward(
        self, keys: torch.Tensor, clicks: torch.Tensor | float = 0.0, slots: torch.Tensor | int = 0
    ) -> torch.Tensor:
        """Returns float32 values of shape (*keys.shape, embedding_dim), on the keys' device.

        Each key that a backward pass reaches counts as one show. Its click and its slot come
        from clicks and slots, which are broadcast to the keys' shape.
        """
        if not torch.is_grad_enabled():
            return _pull(self, keys)
        _scaling.watch_scalers()
        counts = torch.ones((*keys.shape, _COUNTS), dtype=torch.float32, device=keys.device)
        try:
            counts[..., 0], counts[..., 2] = slots, clicks
        except RuntimeError as error:
            raise UsageError(f"clicks and slots must fit keys of shape {list(keys.shape)}: {error}") from None
        # Autograd visits only a function with an input that needs a gradient.
        rows: torch.Tensor = _PullAndPush.apply(counts.detach().requires_grad_(), keys, self)  # type: ignore[no-untyped-call]
        return rows

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, embedding_dim={self.embedding_dim}"


def _pull(module: Embedding, keys: torch.Tensor) -> torch.Tensor:
    return module.table.pull(keys)[..., -module.embedding_dim :].to(keys.device, copy=True)


def _rows(module: Embedding, counts: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    rows = counts.new_zeros((*counts.shape[:-1], module.table.push_width))
    rows[..., :_COUNTS] = counts
    rows[..., -module.embedding_dim :] = gradient * module.gradient_scale
    return rows


class _PullAndPush(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counts: torch.Tensor, keys: torch.Tensor, module: Embedding) -> torch.Tensor:  # noqa: ANN401
        ctx.module = module
        ctx.is_recomputed = _scaling.current_backward() != _scaling.NO_BACKWARD
        ctx.save_for_backward(keys, counts)
        return _pull(module, keys)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None, None]:  # noqa: ANN401
        keys, counts = ctx.saved_tensors
        counts, gradient = counts.detach(), gradient.detach()
        scaled = _scaling.find_scaled_step(ctx.is_recomputed)
        if scaled is None:
            _scaling.check_is_not_scaled()
        # A click that is not finite is bad input for the table to refuse, and no overflow.
        if scaled is None or not counts.isfinite().all():
            ctx.module.table.push(keys, _rows(ctx.module, counts, gradient))
        else:
            step, scale = scaled
            step.hold(ctx.module.table, keys, _rows(ctx.module, counts, gradient / scale))
        return None, None, None

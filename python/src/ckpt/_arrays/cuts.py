"""Cuts a large array into boxes that each fit a small buffer."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from .registry import kind_of
from .view import View


def cut(view: View, limit: int) -> Iterator[View]:
    """Yields shards that make up the view, in order. Only a single element can be larger than limit."""
    form = view.form
    dimensions = len(form.shape) - bool(form.packed)
    if form.size <= limit or not dimensions:
        yield view
        return
    # Along the first dimension whose rows fit, it takes several. Along those before, one at a time.
    row_sizes = [form.size // math.prod(form.shape[: axis + 1]) for axis in range(dimensions)]
    axis = next((axis for axis, size in enumerate(row_sizes) if size <= limit), dimensions - 1)
    rows_at_once, inner = max(1, limit // row_sizes[axis]), form.shape[axis + 1 :]
    origin, address = form.offset or (0,) * len(form.shape), view.address
    for outer in itertools.product(*map(range, form.shape[:axis])):
        for first in range(0, form.shape[axis], rows_at_once):
            rows = min(rows_at_once, form.shape[axis] - first)
            start, shape = (*outer, first, *(0 for _ in inner)), (*(1 for _ in outer), rows, *inner)
            piece = copy.copy(view)
            offset = tuple(a + b for a, b in zip(origin, start, strict=True))
            piece.form = replace(
                form, shape=shape, size=rows * row_sizes[axis], whole=form.whole_shape, offset=offset
            )
            piece.address, address = address, address + piece.form.size
            if view.layout is not None:
                box = [slice(start[i], start[i] + shape[i]) for i in range(axis + 1)]
                piece.array = kind_of(view.array).part(view.array, box)
            yield piece

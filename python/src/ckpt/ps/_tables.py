"""The servers' tables, as tensors."""

import datetime

import torch

from .._errors import UsageError
from ._link import Link

_KEY_TYPES = (torch.int64, torch.int32, torch.uint64, torch.uint32)


class Sparse:
    """A table of rows under 64-bit keys. A negative key stands for the same bits, unsigned.

    A pull gives pull_width floats for each key: show, click, weight and the dim values of the
    embedding. A push takes push_width: slot, show, click and the gradients of the rest.
    """

    def __init__(self, link: Link, name: str) -> None:
        self.name = name
        self.link = link
        self._table = {"table": name}
        shape = link.call("ps.table", **self._table)
        self.dim: int = shape["dim"]
        self.pull_width: int = shape["pull_width"]
        self.push_width: int = shape["push_width"]
        self.is_geo: bool = shape["geo"]

    def pull(self, keys: torch.Tensor) -> torch.Tensor:
        """Returns a row for each key, in main memory. An unknown key gives zeros."""
        keys = _host_keys(keys)
        rows = torch.empty((*keys.shape, self.pull_width), dtype=torch.float32, device="cpu")
        self.link.transfer("ps.pull", self._table, keys, rows)
        return rows

    def push(self, keys: torch.Tensor, rows: torch.Tensor) -> None:
        """The rows of a repeated key are summed. A sync table holds them until the step ends."""
        keys = _host_keys(keys)
        self.link.transfer("ps.push", self._table, keys, _host_values(rows, (*keys.shape, self.push_width)))

    def end_day(self, date: datetime.date) -> int | None:
        """Shrinks and ages the table, and returns the rows deleted, or None if that day has been ended."""
        if not isinstance(date, datetime.date):
            raise UsageError(f"a day is a datetime.date, not {date!r}")
        deleted: int | None = self.link.call("ps.end_day", table=self.name, date=date.isoformat()[:10])
        return deleted


class Dense:
    """A vector of size weights, which the servers train."""

    def __init__(self, link: Link, name: str) -> None:
        self.name = name
        self._link = link
        self._table = {"table": name, "dense": True}
        self._no_keys = torch.empty(0, dtype=torch.int64, device="cpu")
        self.size: int = link.call("ps.table", **self._table)["dim"]

    def pull(self) -> torch.Tensor:
        weights = torch.empty(self.size, dtype=torch.float32, device="cpu")
        self._link.transfer("ps.pull", self._table, self._no_keys, weights)
        return weights

    def push(self, gradient: torch.Tensor) -> None:
        self._link.transfer("ps.push", self._table, self._no_keys, _host_values(gradient, (self.size,)))


def _host_keys(keys: torch.Tensor) -> torch.Tensor:
    if not isinstance(keys, torch.Tensor) or keys.dtype not in _KEY_TYPES:
        what = keys.dtype if isinstance(keys, torch.Tensor) else type(keys).__name__
        raise UsageError(f"keys are a torch.Tensor of 32-bit or 64-bit integers, not {what}")
    if keys.dtype is not torch.int64 or not keys.is_cpu:
        keys = keys.to("cpu", torch.int64)
    return keys.contiguous()


def _host_values(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if values.shape != shape:
        raise UsageError(f"the values have shape {list(values.shape)}, want {list(shape)}")
    return values.detach().to("cpu", torch.float32).resolve_neg().contiguous()

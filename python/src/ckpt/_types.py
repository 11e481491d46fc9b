"""The plain values that the package takes and returns."""

import math
import numbers
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from . import _peers
from ._errors import Error, UsageError

State = dict[Any, Any]
Message = dict[str, Any]
Progress = Callable[[int, int], object]
# A checkpoint's number, or a selector: "latest", "healthy", "step=STEP", or "best=METRIC:min" (or max).
Number = int | str
# From a stored path, or the start of several, to the state's. None leaves it out.
Rename = Mapping[str, str | None] | Callable[[str], str | None]


def check_number(number: Number | None) -> None:
    """Leaves it to the binary to judge the text of a selector."""
    is_selector = isinstance(number, str) and number != ""
    if not (number is None or is_selector or (type(number) is int and 0 < number < 2**63)):
        raise UsageError(f"{number!r} is not a selector or a checkpoint number; they start at 1")


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
            raise UsageError(f"{name} must be a positive number, not {value!r}")


@dataclass(frozen=True)
class Ranks:
    """Ranks() is a process that saves alone, whatever launched it.

    launch must be the same on all ranks and new on every restart.
    """

    rank: int = 0
    world_size: int = 1
    launch: str = ""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank {self.rank} is outside a world of {self.world_size}")
        if self.world_size > 1 and not self.launch:
            raise UsageError(f"{self.world_size} ranks need a launch ID")

    @classmethod
    def from_torch(cls) -> "Ranks":
        """Agrees on a new launch ID over torch.distributed's default group.

        Every rank must call it, after init_process_group. It works under any launcher.
        """
        return cls._from_group(_peers.TorchGroup.find(), "torch.distributed.init_process_group")

    @classmethod
    def from_jax(cls) -> "Ranks":
        """Like from_torch, for the processes of jax.distributed."""
        return cls._from_group(_peers.JaxGroup.find(), "jax.distributed.initialize")

    @classmethod
    def _from_group(cls, group: _peers.Group | None, start: str) -> "Ranks":
        if group is None:
            raise UsageError(f"call {start} first")
        return cls(group.rank, group.world_size, group.share(uuid.uuid4().hex))


@dataclass(frozen=True)
class Origin:
    """The checkpoint that another was copied from."""

    root: str
    number: int


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. Its number is its place in commit order, not its step.

    A save that was loaded from memory has the number 0, and no path.
    """

    number: int
    uuid: str
    time: datetime
    step: int
    epoch: int
    bytes: int
    stored_bytes: int
    world_size: int
    path: str
    metrics: Mapping[str, float]
    labels: Mapping[str, str]
    pinned: bool = field(default=False, kw_only=True)
    # Why it cannot be loaded, if that is known. Its other fields may then be empty.
    problem: str | None = field(default=None, kw_only=True)
    # What is not finite, or which replica differs. If it has diverged, a load of the newest passes it.
    unhealthy: str | None = field(default=None, kw_only=True)
    diverged: bool = field(default=False, kw_only=True)
    # A rollback has gone back past it.
    abandoned: bool = field(default=False, kw_only=True)
    # How long the save took, and how long it held up training. 0 if they were not recorded.
    save_seconds: float = field(default=0.0, kw_only=True)
    stall_seconds: float = field(default=0.0, kw_only=True)
    origin: Origin | None = field(default=None, kw_only=True)
    # Where a load has read this rank's share: memory, peer, cache or store.
    source: str | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True, eq=False)
class Loaded(Checkpoint):
    """A checkpoint that has been loaded. It equals the plain Checkpoint."""

    # The state's paths that were left as they were, and the stored ones that had no place.
    missing: list[str]
    unexpected: list[str]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Checkpoint):
            return NotImplemented
        return all(
            getattr(self, each.name) == getattr(other, each.name)
            for each in fields(Checkpoint)
            if each.compare
        )

    __hash__ = Checkpoint.__hash__


@dataclass(frozen=True)
class Restored(Checkpoint):
    """A checkpoint whose files have been verified and put in directory."""

    directory: Path


@dataclass(frozen=True)
class Exported:
    """What an export wrote, and the number and step of its checkpoint."""

    number: int
    step: int
    path: str
    bytes: int
    tensors: tuple[str, ...]
    averaged: tuple[int, ...] = ()  # the checkpoints of a mean, of which number is the newest


@dataclass(frozen=True, kw_only=True)
class Keep:
    """What survives pruning: the union of these rules. With none, everything does."""

    last: int | None = None
    best: int | None = None
    best_by: str | None = None  # "NAME:min" or "NAME:max"
    every: int | None = None  # steps
    within: timedelta | None = None
    unscored: int | None = None  # the newest that still lack the best_by metric


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that has happened. Fields that do not apply to its kind are zero."""

    kind: str  # save, memory, skip, unhealthy, upload, load, fallback, retry, prune or rollback
    number: int
    step: int
    seconds: float
    stall_seconds: float
    bytes: int
    stored_bytes: int
    deleted: tuple[int, ...]
    error: Error | None


@dataclass(frozen=True)
class Lag:
    """The saves that are durable in cache_dir, and newer than the store's newest."""

    saves: int
    first_step: int
    last_step: int
    since: datetime  # when the oldest was made
    error: str | None  # why the last upload failed


@dataclass(frozen=True)
class MemorySaves:
    """Counts one rank's saves to memory."""

    saved: int
    skipped: int
    failed: int
    last_step: int | None  # that was saved


def to_lag(record: Message | None) -> Lag | None:
    if record is None:
        return None
    since = datetime.fromtimestamp(record["since"], timezone.utc)
    error = record["failure"]["message"] if "failure" in record else None
    return Lag(record["saves"], record["first_step"], record["last_step"], since, error)


def to_checkpoint(record: Message | None) -> Checkpoint | None:
    return None if record is None else Checkpoint(**checkpoint_fields(record))


def checkpoint_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the command's JSON, ignoring the fields that a newer binary may add."""
    copied = ("number", "uuid", "step", "epoch", "bytes", "stored_bytes", "world_size", "path")
    origin = record.get("origin")
    return {name: record[name] for name in copied} | {
        "time": parse_time(record["time"]),
        "metrics": parse_metrics(record),
        "labels": record.get("labels") or {},
        "pinned": record.get("pinned", False),
        "problem": record.get("problem"),
        "unhealthy": record.get("unhealthy"),
        "diverged": record.get("diverged", False),
        "abandoned": record.get("abandoned", False),
        "save_seconds": record.get("save_seconds", 0.0),
        "stall_seconds": record.get("stall_seconds", 0.0),
        "source": record.get("source"),
        "origin": Origin(origin["root"], origin["number"]) if origin else None,
    }


def parse_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    # float also reads "NaN", "+Inf" and "-Inf".
    return {name: float(value) for name, value in (record.get("metrics") or {}).items()}


def parse_time(text: str) -> datetime:
    # Before Python 3.11, fromisoformat refuses both "Z" and nanoseconds.
    zone = text[19:].lstrip(".0123456789")
    return datetime.strptime(text[:19] + zone, "%Y-%m-%dT%H:%M:%S%z").astimezone(timezone.utc)

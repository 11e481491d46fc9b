"""Plain values passed to and from a Store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from ._command import Command, NoCheckpointError, UsageError, flags

# A checkpoint's number, or a selector: "latest", "step=STEP", "best=METRIC:min" or "best=METRIC:max".
Number = int | str


def check_number(number: Number | None) -> None:
    """Leaves it to the binary to judge the text of a selector."""
    is_selector = isinstance(number, str) and number != ""
    if not (number is None or is_selector or (type(number) is int and 0 < number < 2**63)):
        raise UsageError(f"{number!r} is not a selector or a checkpoint number; they start at 1")


@dataclass(frozen=True)
class Origin:
    """The checkpoint that another was copied from."""

    root: str
    number: int


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. Its number is its place in commit order, not its step."""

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
    # A rollback has gone back past it.
    abandoned: bool = field(default=False, kw_only=True)
    # How long the save took, and how long it held up training. 0 if they were not recorded.
    save_seconds: float = field(default=0.0, kw_only=True)
    stall_seconds: float = field(default=0.0, kw_only=True)
    origin: Origin | None = field(default=None, kw_only=True)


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


@dataclass(frozen=True, kw_only=True)
class Keep:
    """What survives pruning: the union of these rules. With none, everything does."""

    last: int | None = None
    best: int | None = None
    best_by: str | None = None  # "NAME:min" or "NAME:max"
    every: int | None = None  # steps
    within: timedelta | None = None
    unscored: int | None = None  # the newest that still lack the best_by metric


def keep_flags(keep: Keep) -> list[str]:
    within = None if keep.within is None else f"{keep.within.total_seconds():f}s"
    return flags(
        keep_last=keep.last,
        keep_best=keep.best,
        best_by=keep.best_by,
        keep_every=keep.every,
        keep_within=within,
        keep_unscored=keep.unscored,
    )


def list_checkpoints(command: Command, root: str) -> list[Checkpoint]:
    try:
        records = command.run("ls", [], root)
    except NoCheckpointError:
        return []
    return [Checkpoint(**checkpoint_fields(record)) for record in records]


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
        "abandoned": record.get("abandoned", False),
        "save_seconds": record.get("save_seconds", 0.0),
        "stall_seconds": record.get("stall_seconds", 0.0),
        "origin": Origin(origin["root"], origin["number"]) if origin else None,
    }


def parse_metrics(record: Mapping[str, Any]) -> dict[str, float]:
    # float also reads "NaN", "+Inf" and "-Inf".
    return {name: float(value) for name, value in (record.get("metrics") or {}).items()}


def parse_time(text: str) -> datetime:
    # Before Python 3.11, fromisoformat refuses both "Z" and nanoseconds.
    zone = text[19:].lstrip(".0123456789")
    return datetime.strptime(text[:19] + zone, "%Y-%m-%dT%H:%M:%S%z").astimezone(timezone.utc)

"""Plain values passed to and from a Store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from ._command import Command, NoCheckpointError, flags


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


@dataclass(frozen=True)
class Restored(Checkpoint):
    """A checkpoint whose files have been verified and put in directory."""

    directory: Path


@dataclass(frozen=True, kw_only=True)
class Keep:
    """What survives pruning: the union of these rules. With none, everything does."""

    last: int | None = None
    best: int | None = None
    best_by: str | None = None  # "NAME:min" or "NAME:max"
    every: int | None = None  # steps
    within: timedelta | None = None


def keep_flags(keep: Keep) -> list[str]:
    within = None if keep.within is None else f"{keep.within.total_seconds():f}s"
    return flags(
        keep_last=keep.last,
        keep_best=keep.best,
        best_by=keep.best_by,
        keep_every=keep.every,
        keep_within=within,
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
    return {name: record[name] for name in copied} | {
        "time": _parse_time(record["time"]),
        # float also reads "NaN", "+Inf" and "-Inf".
        "metrics": {name: float(value) for name, value in (record.get("metrics") or {}).items()},
        "labels": record.get("labels") or {},
        "pinned": record.get("pinned", False),
        "problem": record.get("problem"),
    }


def _parse_time(text: str) -> datetime:
    # Before Python 3.11, fromisoformat refuses both "Z" and nanoseconds.
    zone = text[19:].lstrip(".0123456789")
    return datetime.strptime(text[:19] + zone, "%Y-%m-%dT%H:%M:%S%z").astimezone(timezone.utc)

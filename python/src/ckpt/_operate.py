"""Looking after runs without a Saver. These calls act alone under any launcher."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import Any

from ._engine.command import Command, flags
from ._engine.rehearsal import place
from ._errors import NoCheckpointError
from ._types import Checkpoint, Number, check_number, checkpoint_fields, parse_metrics, parse_time

_Path = str | os.PathLike[str]

_EXIT_STALE = 6


@dataclass(frozen=True)
class RolledBack(Checkpoint):
    """The checkpoint that restarts now resume from. A rollback to the last of abandons undoes that."""

    abandons: tuple[Checkpoint, ...]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One root. number, step, time and metrics are those of its newest sound checkpoint."""

    root: str
    number: int | None
    step: int | None
    time: datetime | None
    metrics: Mapping[str, float]
    save_seconds: float
    stall_seconds: float
    restarts: int
    goodput: float | None
    checkpoints: int
    stored_bytes: int
    stale: bool
    problem: str | None


def rollback(
    root: _Path, number: Number, *, dry_run: bool = False, verify: bool = True, binary: _Path | None = None
) -> RolledBack:
    """Makes every restart resume from that checkpoint, and fences the root's writer."""
    check_number(number)
    options = flags(dry_run=dry_run, no_verify=not verify)
    record = Command(binary).run("rollback", options, place(root, writes=True), str(number))
    return RolledBack(**checkpoint_fields(record), abandons=tuple(_checkpoints(record["abandons"])))


def remove(
    root: _Path, *numbers: Number, dry_run: bool = False, binary: _Path | None = None
) -> list[Checkpoint]:
    """Deletes them all, or none if one is pinned or a base. Removing the newest fences the writer."""
    for number in numbers:
        check_number(number)
    return _checkpoints(
        Command(binary).run("rm", flags(dry_run=dry_run), place(root, writes=True), *map(str, numbers))
    )


def copy(
    source: _Path, destination: _Path, *, number: Number | None = None, binary: _Path | None = None
) -> list[Checkpoint]:
    """Copies what destination lacks, or one checkpoint and its bases, and fences destination's writer.

    Returns the checkpoints as destination has them.
    """
    check_number(number)
    roots = place(source, writes=False), place(destination, writes=True)
    return _checkpoints(Command(binary).run("cp", flags(number=number), *roots))


def status(path: _Path, *, max_age: timedelta | None = None, binary: _Path | None = None) -> list[Run]:
    """Returns the runs at or below a path or URL. One with no sound checkpoint within max_age is stale."""
    options = flags(max_age=None if max_age is None else f"{max_age.total_seconds():f}s")
    try:
        records = Command(binary).run("status", options, place(path, writes=False), also_accept=_EXIT_STALE)
    except NoCheckpointError:
        return []
    return [_run(record) for record in records]


def _checkpoints(records: list[Any]) -> list[Checkpoint]:
    return [Checkpoint(**checkpoint_fields(record)) for record in records]


def _run(record: Mapping[str, Any]) -> Run:
    converted = {
        "time": parse_time(record["time"]) if record["time"] else None,
        "metrics": parse_metrics(record),
        "problem": record["problem"] or None,
    }
    return Run(**{field.name: record[field.name] for field in fields(Run)} | converted)

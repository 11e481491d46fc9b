"""How far the store is behind the cache."""

from dataclasses import dataclass
from datetime import datetime, timezone

from ._agent import Message


@dataclass(frozen=True)
class Lag:
    """The saves that are durable in cache_dir, and newer than the store's newest."""

    saves: int
    first_step: int
    last_step: int
    since: datetime  # when the oldest was made
    error: str | None  # why the last upload failed


def to_lag(record: Message | None) -> Lag | None:
    if record is None:
        return None
    since = datetime.fromtimestamp(record["since"], timezone.utc)
    return Lag(record["saves"], record["first_step"], record["last_step"], since, record.get("error"))

"""Compares the arrays that several ranks hold, and picks the rank that writes each."""

import collections
import hashlib
import heapq
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .._arrays.array_kind import CHECKSUM_BYTES
from .._arrays.registry import checksums
from .._arrays.view import Role, View
from .._peers import Peers
from .object_kind import Writer

# By name, the checksums of the arrays that a rank shares with one group of ranks.
Table = Mapping[str, bytes]
# The name of an array that differs, and each holder's checksum.
Variants = tuple[str, dict[int, bytes]]
Group = tuple[int, int, int]
TRAINED = (Role.WEIGHTS, Role.MODEL, Role.UNSURE, Role.MASKED)
_WORD = 8  # bytes


@dataclass(frozen=True)
class Replica:
    name: str
    view: View
    role: Role
    # The ranks that hold it, in order.
    holders: Sequence[int]
    # None for a part of a distributed array.
    writer: Writer | None

    @property
    def key(self) -> str:
        """Tells it from the other parts of its array, of which a rank may have several."""
        offset = self.view.form.offset
        return self.name if offset is None else f"{self.name}\0{offset}"

    @property
    def group(self) -> Group:
        """Tells its holders from those of other replicas, in a few bytes."""
        return self.holders[0], self.holders[-1], len(self.holders)


@dataclass
class Comparison:
    """It is the same on all ranks."""

    # By name, a rank whose values differ from those that are stored, and not by design.
    drifts: dict[str, int] = field(default_factory=dict)
    # The ranks that the majority, or else the first rank, disagrees with.
    outvoted: set[int] = field(default_factory=set)
    differing: set[str] = field(default_factory=set)
    is_complete: bool = False

    def only_writer(self, replica: Replica) -> int | None:
        """Returns None if any holder may write it. Otherwise all comes from one real replica."""
        is_unsure = not self.is_complete or self.outvoted or replica.key in self.differing
        if not (is_unsure or replica.writer is Writer.RANK_0):
            return None
        return self.first_in_majority(replica.holders)

    def first_in_majority(self, holders: Sequence[int]) -> int:
        return next((rank for rank in holders if rank not in self.outvoted), holders[0])


def compare(
    replicas: Sequence[Replica], peers: Peers, *, known: Mapping[int, bytes] = {}, has_failed: bool = False
) -> Comparison:
    """It is collective, also for a rank that has failed. known has checksums by the ID of their array."""
    compared = [] if has_failed else [replica for replica in replicas if replica.writer is not Writer.RANK_0]
    unknown = [replica.view.array for replica in compared if id(replica.view.array) not in known]
    try:
        sums = {**known, **dict(zip(map(id, unknown), checksums(unknown), strict=True))}
    except Exception:
        peers.total([1, 0, 0])
        raise
    trained = [replica for replica in compared if replica.role in TRAINED]
    others = [replica for replica in compared if replica.role not in TRAINED]
    tables = [_tables(part, sums) for part in (trained, others)]
    failures, *imbalances = peers.total([has_failed, *(_balance(part, peers.rank) for part in tables)])
    if failures:
        return Comparison()
    return judge(
        *(_gather_variants(mine, peers) if off else [] for mine, off in zip(tables, imbalances, strict=True))
    )


def judge(trained: list[Variants], others: list[Variants]) -> Comparison:
    """Weights and optimizer state must be equal. Other arrays may differ by design."""
    result = Comparison(differing={name for name, _ in trained + others}, is_complete=True)
    faults = trained + [(name, held) for name, held in others if _is_fault_in_other(held)]
    for _, held in faults:
        right = _majority(held) or held[min(held)]
        result.outvoted |= {rank for rank, checksum in held.items() if checksum != right}
    for name, held in faults:
        stored = held[result.first_in_majority(sorted(held))]
        other = min(rank for rank, checksum in held.items() if checksum != stored)
        result.drifts.setdefault(name.partition("\0")[0], other)
    return result


def _tables(replicas: Iterable[Replica], sums: Mapping[int, bytes]) -> dict[Group, Table]:
    tables: dict[Group, dict[str, bytes]] = collections.defaultdict(dict)
    for replica in replicas:
        tables[replica.group][replica.key] = sums[id(replica.view.array)]
    return dict(tables)


def _balance(tables: Mapping[Group, Table], rank: int) -> int:
    """Returns a number that adds up to zero over all ranks if each group's tables are equal."""
    total = 0
    for group, table in tables.items():
        digest = hashlib.blake2b(ascii(group).encode(), digest_size=5)
        for name in sorted(table):
            digest.update(ascii(name).encode() + table[name])
        first, _, size = group
        total += int.from_bytes(digest.digest(), "big") * (1 - size if rank == first else 1)
    return total


def _gather_variants(mine: Mapping[Group, Table], peers: Peers) -> list[Variants]:
    held: dict[tuple[object, str], dict[int, bytes]] = collections.defaultdict(dict)
    for rank, tables in enumerate(peers.gather(mine)):
        for group, table in tables.items():
            for name, checksum in table.items():
                held[group, name][rank] = checksum
    return [(name, by_rank) for (_, name), by_rank in held.items() if len(set(by_rank.values())) > 1]


def _majority(held: Mapping[int, bytes]) -> bytes | None:
    checksum, count = collections.Counter(held.values()).most_common(1)[0]
    return checksum if 2 * count > len(held) else None


def _is_local(held: Mapping[int, bytes]) -> bool:
    """Values that differ by design differ throughout. A fault strikes in one place."""
    first, *others = set(held.values())
    places = range(0, len(first), _WORD)
    return len(places) > 1 and all(
        sum(first[at : at + _WORD] != other[at : at + _WORD] for at in places) == 1 for other in others
    )


def _is_fault_in_other(held: Mapping[int, bytes]) -> bool:
    return len(held[min(held)]) >= CHECKSUM_BYTES and _is_local(held)


def is_meant_to_be_equal(table: Table, peers: Peers) -> bool:
    """Reports whether all ranks have the same table, or would have but for a fault. It is collective."""
    mine = {(0, peers.world_size - 1, peers.world_size): table}
    names = {group: dict.fromkeys(table, b"") for group in mine}
    other_names, other_values = peers.total([_balance(names, peers.rank), _balance(mine, peers.rank)])
    if other_names or not other_values:
        return not other_names
    return all(_majority(held) or _is_local(held) for _, held in _gather_variants(mine, peers))


def deal(replicas: Sequence[Replica], comparison: Comparison, world_size: int) -> tuple[list[int], str]:
    """Returns the writer of each replica, and a digest of those that all ranks hold whole.

    Each of those goes, largest first, to the rank with the fewest bytes so far. All ranks that
    have the same digest make the same deal.
    """
    digest, writers = hashlib.sha256(), [0] * len(replicas)
    loads = [(0, rank) for rank in range(world_size)]
    for i, replica in sorted(enumerate(replicas), key=lambda item: (-item[1].view.form.size, item[1].key)):
        form, only = replica.view.form, comparison.only_writer(replica)
        if replica.writer:
            digest.update(ascii((replica.key, form.dtype, form.shape, replica.writer.name)).encode())
        if only is not None:
            writers[i] = only
        elif replica.writer:
            load, writers[i] = loads[0]
            heapq.heapreplace(loads, (load + form.size, writers[i]))
        else:
            writers[i] = replica.holders[zlib.crc32(replica.key.encode()) % len(replica.holders)]
    return writers, digest.hexdigest()[:16]

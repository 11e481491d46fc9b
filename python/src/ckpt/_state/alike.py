"""Objects that are probably the same on all ranks, though nothing keeps them so, as a frozen teacher is."""

import hashlib
from collections.abc import Iterator

from .._arrays.array_kind import DistributedKind
from .._arrays.lookup import derives_from
from .._arrays.registry import array_kind, checksums
from .._arrays.view import Array
from .._peers import Peers
from . import attributes, families
from .object_kind import Surveyed, Writer
from .registry import live_parts, object_kind
from .stateful import StatefulKind
from .values import Value


def find_shared(survey: Surveyed, peers: Peers) -> dict[int, Writer]:
    """Returns, by ID, those whose arrays are equal on all ranks. It is collective.

    Any other is stored for each rank, so a difference is never lost.
    """
    likely = [
        part
        for value in survey.objects.values()
        if (kind := object_kind(type(value)))
        for part in kind.likely_replicas(value)
        if survey.is_saved_by_itself(part) and _can_be_asked(part)
    ]
    if not likely:
        return {}
    # These add up to zero if all ranks have the same digest.
    weight = 1 if peers.rank else 1 - peers.world_size
    sums = peers.total([weight * _digest(part, survey, peers.rank) for part in likely])
    return {id(part): Writer.ANY_RANK for part, total in zip(likely, sums, strict=True) if total == 0}


def _can_be_asked(value: Value) -> bool:
    """A loader's state is its rank's own. Optimizers are compared by their kind."""
    cls = type(value)
    is_plain = attributes.is_stateful(cls) and not hasattr(cls, "__iter__") and not hasattr(cls, "__next__")
    return derives_from(cls, "torch.nn", "Module") or (is_plain and not families.is_optimizer(value))


def _digest(value: Value, survey: Surveyed, rank: int) -> int:
    try:
        arrays = list(_arrays_in(value, survey, {id(value)}))
        text = repr([tuple(array.shape) for array in arrays]).encode() + b"".join(checksums(arrays))
    except Exception:  # noqa: BLE001 (if the save fails on it too, that says why)
        text = str(rank).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=5).digest(), "big")


def _arrays_in(value: Value, survey: Surveyed, seen: set[int]) -> Iterator[Array]:
    kind = object_kind(type(value))
    for part in live_parts(kind.get_state(value) if isinstance(kind, StatefulKind) else value.state_dict()):
        if library := array_kind(type(part)):
            yield from () if isinstance(library, DistributedKind) else [part]
        elif id(part) not in seen and not survey.is_saved_by_itself(part):
            if not _can_be_asked(part):
                raise TypeError("its arrays cannot be listed")
            seen.add(id(part))
            yield from _arrays_in(part, survey, seen)

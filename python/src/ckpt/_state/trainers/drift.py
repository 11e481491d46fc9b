"""Compares the replicas of a trainer that saves only rank 0's weights."""

import contextlib
import sys
from collections.abc import Iterator, Mapping

from ..._arrays.registry import view
from ..._arrays.torch import KIND, is_lazy
from ..._arrays.view import Role
from ..._engine.session import Session
from .. import modules, replicas, wrappers
from ..object_kind import Writer
from ..replicas import Replica
from ..values import Value


@contextlib.contextmanager
def weights_of_majority(session: Session, model: Value) -> Iterator[Mapping[str, int]]:
    """Yields the drifts, while rank 0 holds the majority's weights. It is collective."""
    peers = session.peers()
    writers = modules.KIND.shared_arrays(model, peers.world_size) if peers else {}
    if not (peers and writers):
        yield {}
        return
    shared = [
        Replica(
            wrappers.plain_name(name), view(weight), Role.WEIGHTS, range(peers.world_size), Writer.ANY_RANK
        )
        for name, weight in wrappers.unwrap(model).named_parameters()
        if writers.get(id(weight)) is Writer.ANY_RANK and KIND.owns(type(weight)) and not is_lazy(weight)
    ]
    comparison = replicas.compare(shared, peers)
    with contextlib.ExitStack() as undo:
        for replica in shared:
            source = comparison.only_writer(replica)
            if source and replica.name in comparison.differing:
                weight = replica.view.array.data
                theirs = weight.to("cpu", copy=True, memory_format=sys.modules["torch"].contiguous_format)
                peers.broadcast(theirs, source)
                if peers.rank == 0:
                    undo.callback(weight.copy_, weight.to("cpu", copy=True))
                    weight.copy_(theirs)
        yield comparison.drifts

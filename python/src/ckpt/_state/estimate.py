"""How much shared memory this rank's saves will need, without asking any object for its state."""

from .._arrays.array_kind import DistributedKind
from .._arrays.blocks import space_for
from .._arrays.registry import is_array, kind_of
from .._arrays.view import Array
from .._engine.session import Session
from .._types import Ranks
from .families import has_groups, parameters_of
from .object_kind import Writer
from .registry import object_kind
from .values import Value


def reserve_memory(session: Session, state: Value) -> None:
    try:
        sizes, device = _Estimate(state, session.ranks).shares()
    except (RuntimeError, ValueError, TypeError):  # a save will say what is wrong with the state
        return
    session.reserve(sum(sizes), sum(map(space_for, sizes)), device)


class _Estimate:
    def __init__(self, state: Value, ranks: Ranks) -> None:
        self._ranks = ranks
        # Each array comes with the optimizer whose state it is, if any.
        self._held: dict[int, tuple[Array, Value]] = {}
        self._to_come: list[tuple[Array, Value]] = []
        self._writers: dict[int, Writer] = {}
        self._collect(state, None)

    def _collect(self, value: Value, optimizer: Value) -> None:
        if is_array(value):
            self._held[id(value)] = value, optimizer
        elif kind := object_kind(type(value)):
            optimizer = value if has_groups(value) else optimizer
            self._to_come += [(array, optimizer) for array in kind.arrays_to_come(value)]
            if self._ranks.world_size > 1:
                self._writers |= kind.shared_arrays(value, self._ranks.world_size)
            for item in kind.contents(value):
                self._collect(item, optimizer)

    def shares(self) -> tuple[list[int], object | None]:
        """Returns this rank's share of each array, and a CUDA device that holds one."""
        arrays = [*self._held.values(), *self._to_come]
        optimizers = {id(optimizer): optimizer for _, optimizer in arrays if optimizer is not None}
        for key, optimizer in optimizers.items():
            if all(id(parameter) in self._writers for parameter in parameters_of(optimizer)):
                self._writers[key] = Writer.ANY_RANK
        footprints = [kind_of(array).footprint(array) for array, _ in arrays]
        devices = (device for _, device in footprints if device is not None)
        sizes = [size // self._holders(*pair) for pair, (size, _) in zip(arrays, footprints, strict=True)]
        return sizes, next(devices, None)

    def _holders(self, array: Array, optimizer: Value) -> int:
        """Counts the ranks that take turns at storing such an array."""
        if self._ranks.world_size == 1:
            return 1
        kind = kind_of(array)
        if isinstance(kind, DistributedKind):
            return len(kind.holders(array))
        return self._ranks.world_size if id(array) in self._writers or id(optimizer) in self._writers else 1

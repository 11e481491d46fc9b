"""How much shared memory a state will need, without asking any object for its state."""

from .._arrays.blocks import space_for
from .._arrays.registry import is_array, kind_of
from .._arrays.view import Array
from .._engine.session import Session
from .registry import object_kind
from .values import Value


def reserve_memory(session: Session, state: Value) -> None:
    held: dict[int, Array] = {}
    to_come: list[Array] = []
    try:
        _collect(state, held, to_come)
        footprints = [kind_of(array).footprint(array) for array in (*held.values(), *to_come)]
    except (RuntimeError, ValueError):  # a save will say what is wrong with the state
        return
    devices = (device for _, device in footprints if device is not None)
    sizes = [size for size, _ in footprints]
    session.reserve(sum(sizes), sum(map(space_for, sizes)), next(devices, None))


def _collect(value: Value, held: dict[int, Array], to_come: list[Array]) -> None:
    if is_array(value):
        held[id(value)] = value
    elif kind := object_kind(type(value)):
        to_come += kind.arrays_to_come(value)
        for item in kind.contents(value):
            _collect(item, held, to_come)

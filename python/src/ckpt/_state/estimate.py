"""How much shared memory a state will need, without asking any object for its state."""

from .._arrays.dtensor import is_dtensor
from .._arrays.view import Array, is_array
from .._engine.session import Session
from . import objects as _objects
from .values import Value


def reserve_memory(session: Session, state: Value) -> None:
    try:
        size, device = _estimate(state)
    except (RuntimeError, ValueError):  # a save will say what is wrong with the state
        return
    session.reserve(size, device)


def _estimate(state: Value) -> tuple[int, object | None]:
    """Returns the bytes, and a CUDA device that holds some of them, if there is one."""
    arrays: dict[int, Array] = {}
    to_come = 0
    for leaf in _objects.leaves(state):
        found = [leaf]
        if _objects.is_module(leaf):
            found = [*leaf.parameters(), *leaf.buffers()]
        elif _objects.is_optimizer(leaf):
            found = list(_objects.leaves(list(leaf.state.values())))
            to_come += 0 if found else _moments_size(leaf)
        arrays.update((id(array), array) for array in found if is_array(array))
    devices = (array.device for array in arrays.values() if getattr(array, "is_cuda", False))
    return to_come + sum(map(_padded_size, arrays.values())), next(devices, None)


def _padded_size(array: Array) -> int:
    size: int = (array._local_tensor if is_dtensor(array) else array).nbytes
    return size + (4096 if size >= 1 << 16 else -size % 64)


def _moments_size(optimizer: Value) -> int:
    """Guesses at the state that an optimizer makes in its first step."""
    size = 0
    for group in optimizer.param_groups:
        moments = 2 if "betas" in group else 1 if group.get("momentum") else 0
        size += moments * sum(
            _padded_size(parameter) for parameter in group["params"] if parameter.requires_grad
        )
    return size

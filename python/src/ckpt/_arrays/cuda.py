"""Copies between CUDA tensors and the shared memory."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._errors import log

Tensor = Any

_REGISTER_PORTABLE = 1  # pinned for every device, not just the current one


def pin(address: int, size: int, device: object) -> bool:
    """Reports whether the range is now page-locked. Copies work without that, but slowly."""
    status = _call(device, lambda runtime: runtime.cudaHostRegister(address, size, _REGISTER_PORTABLE))
    if status != 0:
        log.warning("cannot pin %d bytes (CUDA error %d), so copies from the GPU will be slow", size, status)
    return status == 0


def unpin(address: int, device: object) -> bool:
    """Reports whether the driver has let go of the range. device is the one that pinned it."""
    status = _call(device, lambda runtime: runtime.cudaHostUnregister(address))
    if status != 0:
        log.warning("cannot unpin memory (CUDA error %d), so it stays mapped", status)
    return status == 0


def _call(device: object, call: Callable[[Any], int]) -> int:
    """The caller waits, and so is not capturing a CUDA graph meanwhile, which such a call would break."""
    torch, status = sys.modules["torch"], [-1]

    def run() -> None:
        torch.cuda.set_device(device)  # or this thread would make a context on device 0
        status[0] = int(call(torch.cuda.cudart()))

    # CUDA keeps the last error for each thread, and the trainer's next kernel would report it.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return status[0]


def follow(device: object, streams: dict[object, Any]) -> Any:  # noqa: ANN401
    """Returns our stream for the device, which then runs after the work that this thread has queued."""
    torch = sys.modules["torch"]
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    streams[device].wait_stream(torch.cuda.current_stream(device))
    return streams[device]


@contextlib.contextmanager
def making_current(streams: Iterable[Any]) -> Iterator[None]:
    """Within it, this thread's copies wait for no work that the trainer queues later."""
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(sys.modules["torch"].cuda.stream(stream))
        yield


def copy(pairs: Sequence[tuple[Tensor, Tensor]], streams: dict[object, Any]) -> None:
    """Copies the second tensor of each pair to the first. One of the two is on a GPU.

    The copies follow the work queued on each device's current stream, and have ended
    when this returns, even with an exception. streams keeps one for each device, since PyTorch
    caches temporaries for each stream.
    """
    torch = sys.modules["torch"]
    used: dict[object, Any] = {}
    try:
        for target, source in pairs:
            device = target.device if target.is_cuda else source.device
            if device not in used:
                used[device] = follow(device, streams)
            with torch.cuda.stream(streams[device]):
                target.copy_(source, non_blocking=True)
    finally:
        for stream in used.values():
            stream.synchronize()

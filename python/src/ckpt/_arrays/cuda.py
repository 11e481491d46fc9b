"""Copies between CUDA tensors and the shared memory."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._errors import log

Tensor = Any

_REGISTER_PORTABLE = 1  # pinned for every device, not just the current one


def pin(address: int, size: int, device: object) -> bool:
    """Reports whether the range is now page-locked. Copies work without that, but slowly."""
    torch = sys.modules["torch"]

    def register() -> int:
        torch.cuda.set_device(device)  # or this thread would make a context on device 0
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _REGISTER_PORTABLE))

    # CUDA keeps the last error for each thread, and the trainer's next kernel would report it.
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(register).result()
    if status != 0:
        log.warning("cannot pin %d bytes (CUDA error %d), so copies from the GPU will be slow", size, status)
    return status == 0


def unpin(address: int) -> None:
    sys.modules["torch"].cuda.cudart().cudaHostUnregister(address)


def copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies the second tensor of each pair to the first. One of the two is on a GPU.

    The copies follow the work queued on each device's current stream, and have ended
    when this returns, even with an exception.
    """
    torch = sys.modules["torch"]
    streams: dict[object, Any] = {}
    try:
        for target, source in pairs:
            device = target.device if target.is_cuda else source.device
            if device not in streams:
                streams[device] = torch.cuda.Stream(device)
                streams[device].wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(streams[device]):
                target.copy_(source, non_blocking=True)
    finally:
        for stream in streams.values():
            stream.synchronize()

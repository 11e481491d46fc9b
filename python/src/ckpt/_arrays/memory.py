"""This process's mapping of the memory that it shares with the agent."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from .._errors import Error
from . import cuda
from .memmove import address_space

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_DONTFORK, _MADV_POPULATE_WRITE = 10, 23  # on Linux


@functools.cache
def _libc() -> ctypes.CDLL:
    # The mmap module cannot align a mapping, and holds the GIL in madvise.
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_int64]
    libc.munmap.argtypes = [address, size]
    libc.madvise.argtypes = [address, size, number]
    return libc


def _mmap(address: int, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc().mmap(address, size, protection, flags, descriptor, 0)
    if mapped == -1:
        raise Error(f"cannot map {size} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
    return mapped


@dataclass
class _Mapping:
    """What must be freed. It is apart from Memory, so that a finalizer can hold it."""

    descriptor: int
    reserved: int = 0  # where the address range starts that holds the mapping
    address: int = 0
    size: int = 0
    pinned: bool | None = None  # None until it has been tried
    device: object = None  # that pinned it

    def unmap(self) -> None:
        # A driver that still knows the range would copy to the old pages of whatever is mapped there next.
        is_free = not self.pinned or cuda.unpin(self.address, self.device)
        if self.reserved and is_free:
            _libc().munmap(self.reserved, self.size + _HUGE_PAGE)
        self.reserved, self.address, self.size, self.pinned = 0, 0, 0, None

    def close(self) -> None:
        self.unmap()
        os.close(self.descriptor)


class Memory:
    def __init__(self, descriptor: int) -> None:
        self._mapping = _Mapping(descriptor)
        self.streams: dict[object, Any] = {}  # CUDA's, for the copies
        self.close = weakref.finalize(self, self._mapping.close)
        # At exit, other threads may still be copying.
        self.close.atexit = False  # type: ignore[misc]

    @property
    def address(self) -> int:
        return self._mapping.address

    @property
    def size(self) -> int:
        return self._mapping.size

    def map(self, size: int) -> None:
        """Maps so much of the memory, which the host has made at least that large. The address may change."""
        mapping, size = self._mapping, (size + _HUGE_PAGE - 1) & -_HUGE_PAGE
        if size <= mapping.size:
            return
        mapping.unmap()
        # The agent's huge pages map as such only at an aligned address.
        reserved = _mmap(0, size + _HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
        address = (reserved + _HUGE_PAGE - 1) & -_HUGE_PAGE
        try:
            read_write = mmap.PROT_READ | mmap.PROT_WRITE
            _mmap(address, size, read_write, mmap.MAP_SHARED | _MAP_FIXED, mapping.descriptor)
        except Error:
            _libc().munmap(reserved, size + _HUGE_PAGE)
            raise
        mapping.reserved, mapping.address, mapping.size = reserved, address, size
        if sys.platform == "linux":
            _libc().madvise(address, size, _MADV_DONTFORK)  # or loader workers would keep it alive
            _libc().madvise(address, size, _MADV_POPULATE_WRITE)

    def unmap(self) -> None:
        self._mapping.unmap()

    def pin(self, device: object | None) -> None:
        """Lets CUDA copy straight to and from the memory, if there is a device."""
        mapping = self._mapping
        if device is not None and mapping.size and mapping.pinned is None:
            mapping.pinned, mapping.device = cuda.pin(mapping.address, mapping.size, device), device

    def bytes_at(self, position: int, size: int) -> "ctypes.Array[ctypes.c_char]":
        """Returns a buffer that is valid until the next map."""
        return (ctypes.c_char * size).from_address(self.address + position)

    def write(self, position: int, address: int, size: int) -> None:
        """Copies from memory that another thread may free. That raises OSError, and is no crash."""
        rest = address_space()[address : address + size]
        while rest:
            count = os.pwrite(self._mapping.descriptor, rest, position)
            rest, position = rest[count:], position + count

    def forget(self) -> None:
        """Runs in a forked child."""
        if self.close.detach():
            os.close(self._mapping.descriptor)

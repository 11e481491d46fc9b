"""How far a trainer has come, where its host can see that at any time, also after a kill."""

import contextlib
import enum
import mmap
import os
import struct
import time

_POINT, _ENDING = struct.Struct("=qq"), struct.Struct("=q")  # record.go in the host reads them
_FIRST_AT, _LAST_AT, _ENDING_AT = 0, _POINT.size, 2 * _POINT.size
_SIZE = _ENDING_AT + _ENDING.size


class Ending(enum.IntEnum):
    FINISHED = 1
    STOPPED = 2
    LEFT = 3
    FAILED = 4


class Position:
    """Without a file, nobody sees it."""

    def __init__(self, descriptor: int | None = None) -> None:
        self._data: mmap.mmap | bytearray = bytearray(_SIZE)
        self._has_moved = self._has_ended = False
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, bytes(_SIZE), 0)  # a full disk fails here, and not as a SIGBUS later
                self._data = mmap.mmap(descriptor, _SIZE)

    def begin(self, step: int) -> None:
        """It may be called again, closer to the first step."""
        self._has_ended = False
        _ENDING.pack_into(self._data, _ENDING_AT, 0)
        if not self._has_moved:
            for at in (_LAST_AT, _FIRST_AT):
                _POINT.pack_into(self._data, at, step, time.time_ns())

    def reach(self, step: int) -> None:
        self._has_moved = True
        _POINT.pack_into(self._data, _LAST_AT, step, time.time_ns())

    def note_save(self, step: int) -> None:
        """A loop of the trainer's own shows its steps only by its saves."""
        if _POINT.unpack_from(self._data, _LAST_AT)[0] != step:
            self.reach(step)

    def end(self, ending: Ending) -> None:
        """The first reason counts."""
        if not self._has_ended:
            self._has_ended = True
            _ENDING.pack_into(self._data, _ENDING_AT, ending)

    def close(self) -> None:
        data, self._data = self._data, bytearray(_SIZE)
        if isinstance(data, mmap.mmap):
            data.close()

"""Copies PyTorch's tensors to the shared memory on another thread, while training goes on."""

import sys
import threading
from collections.abc import Callable, Sequence

from .._arrays import cuda
from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._errors import Error, to_failure

_POLL_INTERVAL = 0.005  # seconds
# A call that outlasts a write of all the blocks at this speed, and this much more, is not such a write.
_SLOWEST_WRITE = 100e6  # bytes a second
_LEAST_PATIENCE = 2  # seconds

# Raises if those blocks may have changed since the step's end. With True, it also looks at their copies.
Check = Callable[[Sequence[int], bool], None]


class LateCopy:
    """Fills the blocks in order, and reports as the request Filled does. Make it on the trainer's thread.

    The host commits only after the last report, and so after the last check.
    """

    def __init__(
        self,
        blocks: Blocks,
        indexes: Sequence[int],
        memory: Memory,
        check: Check,
        report: Callable[..., None],
    ) -> None:
        self.has_failed = False
        self._blocks, self._indexes, self._memory = blocks, indexes, memory
        self._check, self._report = check, report
        self._trainer = threading.current_thread()
        self._trainer_waits = threading.Event()
        devices = {blocks.views[i].array.device for i in indexes if blocks.views[i].array.is_cuda}
        memory.pin(next(iter(devices), None))
        self._streams = [cuda.follow(device, memory.streams) for device in devices]
        self._thread = threading.Thread(target=self._run, name="ckpt-overlap")
        self._thread.start()

    def wait(self, *, is_trainer: bool = False) -> None:
        """is_trainer is for another thread that trains while the first one waits, as autograd's do."""
        if is_trainer or threading.current_thread() is self._trainer:
            self._trainer_waits.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            for batch in self._blocks.batches(self._indexes):
                self._check(batch, False)  # its memory may have been freed
                self._copy(batch)
                self._check(batch, False)
                self._report(size=self._blocks.end_of(batch[-1]))
            self._outlast_trainers_call()
            self._check(self._indexes, True)
        except Exception as error:  # noqa: BLE001 (it fails the save)
            self.has_failed = True
            failure = error if isinstance(error, Error) else Error(f"the overlapped copy failed: {error!r}")
            self._report(failure=to_failure(failure))
        else:
            self._report(done=True)
        finally:
            del self._blocks, self._check, self._report  # they would keep tensors and the host alive

    def _copy(self, batch: Sequence[int]) -> None:
        views = self._blocks.views
        for i in batch:
            if views[i].layout is None:
                self._memory.write(self._blocks.positions[i], views[i].address, views[i].form.size)
        with cuda.making_current(self._streams):
            self._blocks.copy_out(self._memory, indexes=[i for i in batch if views[i].layout is not None])

    def _outlast_trainers_call(self) -> None:
        """PyTorch counts a write only once it has ended, so one that is under way would go unseen.

        The wait has a limit, since the trainer may hang, or be at a barrier with one who awaits this save.
        """
        place = self._trainers_place()
        size = sum(self._blocks.views[i].form.size for i in self._indexes)
        # Polls are counted, so that time does not pass while the process is suspended.
        for _ in range(int((_LEAST_PATIENCE + size / _SLOWEST_WRITE) / _POLL_INTERVAL)):
            if self._trainer_waits.wait(_POLL_INTERVAL):
                return
            if not self._trainer.is_alive() or self._trainers_place() != place:
                return

    def _trainers_place(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._trainer.ident or 0)  # private in name only
        return frame and (id(frame), frame.f_lasti)

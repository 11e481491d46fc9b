"""Arrays laid out in the shared memory, and the copies to and from there."""

import contextlib
import sys
from collections.abc import Callable, Sequence

from .._types import Message
from . import cuda as _cuda
from .memmove import move
from .memory import Memory
from .view import Array, Form, View, is_numpy, over_buffer

_PAGE, _CACHE_LINE = 4096, 64
_LARGE = 16 * _PAGE  # from this size a block starts on a page, for direct I/O


class Blocks:
    """Named tensors, or shards of them, each with a place in the shared memory."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.views: list[View] = []
        self.positions: list[int] = []
        self.size = 0

    def add(self, name: str, view: View) -> None:
        size = view.form.size
        alignment = _PAGE if size >= _LARGE else _CACHE_LINE
        position = (self.size + alignment - 1) & -alignment
        self.names.append(name)
        self.views.append(view)
        self.positions.append(position)
        self.size = position + size

    def message(self) -> Message:
        indexes: dict[Form, int] = {}
        form_indexes = [indexes.setdefault(view.form, len(indexes)) for view in self.views]
        forms = [_form_message(form) for form in indexes]
        return {
            "names": self.names,
            "positions": self.positions,
            "form_indexes": form_indexes,
            "forms": forms,
        }

    def copy_out(self, memory: Memory, filled: Callable[[int], object] | None = None) -> None:
        """Copies the arrays to the memory. filled hears how far from its start that has got."""
        flat, others = self._split(range(len(self.views)))
        self._copy_by_library(memory, others, to_memory=True)
        shared, own, sizes = self._addresses(memory, flat)
        base = memory.address
        move(shared, own, sizes, (lambda address: filled(address - base)) if filled else None)

    def copy_in(self, memory: Memory, indexes: Sequence[int]) -> None:
        """Fills the arrays of those blocks from the memory."""
        flat, others = self._split(indexes)
        self._copy_by_library(memory, others, to_memory=False)
        shared, own, sizes = self._addresses(memory, flat)
        move(own, shared, sizes)

    def _split(self, indexes: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        views = self.views
        others = [i for i in indexes if not views[i].is_flat]
        return [i for i in indexes if views[i].is_flat] if others else indexes, others

    def _addresses(self, memory: Memory, indexes: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        base, positions, views = memory.address, self.positions, self.views
        return (
            [base + positions[i] for i in indexes],
            [views[i].address for i in indexes],
            [views[i].form.size for i in indexes],
        )

    def _copy_by_library(self, memory: Memory, indexes: Sequence[int], *, to_memory: bool) -> None:
        """Copies the arrays that are strided or on a device."""
        on_gpu: list[tuple[Array, Array]] = []
        torch = sys.modules.get("torch")
        # Inference mode may write to any tensor, and records no gradients.
        with torch.inference_mode() if torch else contextlib.nullcontext():
            for i in indexes:
                array, size = self.views[i].array, self.views[i].form.size
                if size == 0:
                    continue
                shared = over_buffer(memory.bytes_at(self.positions[i], size), array)
                target, source = (shared, array) if to_memory else (array, shared)
                if is_numpy(array):
                    target[...] = source
                elif array.is_cuda:
                    memory.pin(array.device)
                    on_gpu.append((target, source))
                else:
                    target.copy_(source)
            if on_gpu:
                _cuda.copy(on_gpu)


def _form_message(form: Form) -> Message:
    shard = None if form.whole is None else {"whole": form.whole, "offset": form.offset}
    return {"dtype": form.dtype, "shape": form.shape, "shard": shard}

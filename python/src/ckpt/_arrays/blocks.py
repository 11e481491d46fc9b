"""Arrays laid out in the shared memory, and the copies to and from there."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from .._types import Message
from .array_kind import ArrayKind
from .memmove import move
from .memory import Memory
from .registry import kind_of
from .view import Form, Role, View

_PAGE, _CACHE_LINE = 4096, 64
_LARGE = 16 * _PAGE  # from this size a block starts on a page, for direct I/O
_BATCH = 32 << 20  # bytes that are copied between two reports


class Blocks:
    """Named tensors, or shards of them, each with a place in the shared memory."""

    def __init__(self, start: int = 0) -> None:
        self.names: list[str] = []
        self.views: list[View] = []
        self.positions: list[int] = []
        self.roles: list[Role] = []
        self.size = start  # where the last one ends

    def add(self, name: str, view: View, role: Role = Role.OTHER) -> None:
        size = view.form.size
        alignment = _PAGE if size >= _LARGE else _CACHE_LINE
        position = (self.size + alignment - 1) & -alignment
        self.names.append(name)
        self.views.append(view)
        self.positions.append(position)
        self.roles.append(role)
        self.size = position + size

    def message(self) -> Message:
        indexes: dict[tuple[Form, Role], int] = {}
        form_indexes = [
            indexes.setdefault((view.form, role), len(indexes))
            for view, role in zip(self.views, self.roles, strict=True)
        ]
        forms = [_form_message(form, role) for form, role in indexes]
        return {
            "names": self.names,
            "positions": self.positions,
            "form_indexes": form_indexes,
            "forms": forms,
        }

    def copy_out(
        self,
        memory: Memory,
        filled: Callable[[int], object] | None = None,
        indexes: Sequence[int] | None = None,
    ) -> None:
        """Copies the arrays, or those of some blocks, to the memory. filled hears how far that has got."""
        flat, others = self._split(range(len(self.views)) if indexes is None else indexes)
        shared, own, sizes = self._addresses(memory, flat)
        base = memory.address
        move(shared, own, sizes, (lambda address: filled(address - base)) if filled and not others else None)
        for batch in self.batches(others) if filled else [others]:
            self._copy_by_kind(memory, batch, to_memory=True)
            if filled:
                filled(self.end_of(batch[-1]))

    def batches(self, indexes: Iterable[int]) -> Iterator[Sequence[int]]:
        """Keeps their order."""
        batch, size = [], 0
        for i in indexes:
            batch.append(i)
            size += self.views[i].form.size
            if size >= _BATCH:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def end_of(self, index: int) -> int:
        return self.positions[index] + self.views[index].form.size

    def copy_in(self, memory: Memory, indexes: Sequence[int]) -> None:
        """Fills the arrays of those blocks from the memory."""
        flat, others = self._split(indexes)
        self._copy_by_kind(memory, others, to_memory=False)
        shared, own, sizes = self._addresses(memory, flat)
        move(own, shared, sizes)

    def _split(self, indexes: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        views = self.views
        others = [i for i in indexes if views[i].layout is not None]
        return [i for i in indexes if views[i].layout is None] if others else indexes, others

    def _addresses(self, memory: Memory, indexes: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        base, positions, views = memory.address, self.positions, self.views
        return (
            [base + positions[i] for i in indexes],
            [views[i].address for i in indexes],
            [views[i].form.size for i in indexes],
        )

    def _copy_by_kind(self, memory: Memory, indexes: Sequence[int], *, to_memory: bool) -> None:
        """Copies the arrays that are strided or on a device."""
        by_kind: dict[ArrayKind, list[tuple[View, int]]] = {}
        for i in indexes:
            view = self.views[i]
            if view.form.size:
                by_kind.setdefault(kind_of(view.array), []).append((view, self.positions[i]))
        for kind, blocks in by_kind.items():
            kind.copy(memory, blocks, to_memory=to_memory)


def space_for(size: int) -> int:
    """Returns about what a block of that size takes, with its alignment."""
    return size + (_PAGE if size >= _LARGE else -size % _CACHE_LINE)


def _form_message(form: Form, role: Role) -> Message:
    shard = None if form.whole is None else {"whole": form.whole, "offset": form.offset}
    return {"dtype": form.dtype, "shape": form.shape, "shard": shard, "role": role}

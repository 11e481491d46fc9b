"""Copies weights and optimizer state during the next forward and backward passes.

They stand still until an optimizer steps, and so that step waits for the copy. Since a trainer may
write to them elsewhere, a parameter is first watched through a step. If one changes during a copy
all the same, that save fails.
"""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._arrays.registry import can_be_weight
from .._arrays.torch import plain_part, tensor_at
from .._arrays.view import Array, View
from .._engine.late_copy import LateCopy
from .._errors import Error, UsageError, log
from . import writers
from .families import has_groups, parameters_of
from .stillness import Stance
from .values import Value

_CHECKED_SAVES = 2  # the first so many are compared with checksums in full
_SMALLEST = 64 << 10  # bytes; a smaller tensor is copied sooner than it is checked

_running: "weakref.WeakSet[Overlap]" = weakref.WeakSet()


class Overlap:
    """objects returns the state's modules and other objects. A rehearsal watches every step."""

    def __init__(self, objects: Callable[[], Iterable[Value]], *, is_rehearsal: bool) -> None:
        self._objects, self._is_rehearsal = objects, is_rehearsal
        # These are by ID: the optimizers whose steps are seen, and those of them that have not been watched.
        self._optimizers: dict[int, Value] = {}
        self._unwatched: dict[int, Value] = {}
        self._still: dict[int, Array] = {}  # the parameters that may be copied late, with their state
        self._watched: list[Stance] = []
        self._is_first_watch = False
        self._copy: LateCopy | None = None
        self._saves = 0
        self._is_given_up = False

    def start(self) -> None:
        """Call it before the first step, and after a rollback."""
        self._end_watch()
        self._unwatched = dict(self._optimizers)
        if "torch" in sys.modules:
            _install_hook()
        _running.add(self)

    def close(self) -> None:
        _running.discard(self)
        self._end_watch()
        if self._copy:
            self._copy.wait()

    @property
    def has_spoiled_last_save(self) -> bool:
        return self._copy is not None and self._copy.has_failed

    def after_step(self) -> None:
        if self._watched or self._is_given_up:  # no optimizer has stepped since
            return
        self._is_first_watch = bool(self._unwatched)
        if self._unwatched:
            self._watched = list(_stances(self._without_known_writers(self._unwatched.values())))
            self._unwatched = {}
        elif self._is_rehearsal:
            self._watched = list(self._still_stances())
        Stance.take_checksums(self._watched)
        for stance in self._watched:
            stance.begin_watch()

    def _end_watch(self) -> list[Stance]:
        watched, self._watched = self._watched, []
        for stance in watched:
            stance.end_watch()
        return watched

    def _without_known_writers(self, optimizers: Iterable[Value]) -> Iterator[tuple[Value, Array]]:
        objects = [*self._objects(), *self._optimizers.values()]
        if swapper := next(filter(writers.swaps_weights, objects), None):
            log.warning("%s may swap the weights, so saves do not overlap", type(swapper).__name__)
            self._is_given_up = True
            return
        written = {id(parameter) for value in objects for parameter in writers.written_by(value)}
        yield from ((each, p) for each in optimizers for p in parameters_of(each) if id(p) not in written)

    def _still_stances(self) -> Iterator[Stance]:
        optimizers = self._optimizers.values()
        return _stances((each, p) for each in optimizers for p in parameters_of(each) if id(p) in self._still)

    def note_optimizer(self, optimizer: Value) -> None:
        if id(optimizer) not in self._optimizers and has_groups(optimizer):
            self._optimizers[id(optimizer)] = self._unwatched[id(optimizer)] = optimizer

    def before_writes(self) -> None:
        """Runs when an optimizer is about to write."""
        if self._copy:
            self._copy.wait(is_trainer=True)
        watched = self._end_watch()
        moved = [stance for stance in watched if stance.has_moved()]
        unseen = [stance for stance in watched if stance.has_changed_unseen()]
        if unseen and not self._is_first_watch:
            raise UsageError(
                f"a parameter of shape {list(unseen[0].parameter.shape)}, or its optimizer state, changes "
                "before the optimizer's step, in a way that a save may not see; leave out overlap"
            )
        self._still |= {id(stance.parameter): stance.parameter for stance in watched}
        for stance in moved + unseen:
            self._still.pop(id(stance.parameter), None)
        if self._is_first_watch and (moved or unseen):
            shapes = sorted({tuple(stance.parameter.shape) for stance in moved + unseen})
            log.warning(
                "parameters of the shapes %s change before the optimizer's step, so they do not overlap",
                shapes,
            )

    def copy_out(self, blocks: Blocks, memory: Memory, report: Callable[..., None]) -> LateCopy | None:
        self._is_given_up |= self.has_spoiled_last_save
        self._copy = None
        by_address = {} if self._is_given_up else {s.values.data_ptr(): s for s in self._still_stances()}
        late = {
            i: by_address[view.address]
            for i, view in enumerate(blocks.views)
            if view.address in by_address and _is_all_of(view, by_address[view.address].values)
        }
        blocks.copy_out(memory, indexes=[i for i in range(len(blocks.views)) if i not in late])
        if not late:
            return None
        self._saves += 1
        if self._saves <= _CHECKED_SAVES:
            Stance.take_checksums(list(late.values()))
        for i, stance in late.items():
            stance.take_sample()
            blocks.views[i].array = stance.values  # the tensor itself may get other memory

        def check(indexes: Sequence[int], is_copied: bool) -> None:
            for i in indexes:
                if late[i].has_moved() or (
                    is_copied
                    and late[i].differs_from(tensor_at(memory, blocks.positions[i], blocks.views[i]))
                ):
                    raise Error(
                        f"{blocks.names[i]} changed before the optimizer's step, while it was being copied; "
                        "from now on saves do not overlap"
                    )

        self._copy = LateCopy(blocks, list(late), memory, check, report)
        return self._copy


def _stances(parameters: Iterable[tuple[Value, Array]]) -> Iterator[Stance]:
    """Takes each parameter with its optimizer."""
    for optimizer, parameter in parameters:
        entry = optimizer.state.get(parameter)
        for tensor in (parameter, *(entry.values() if isinstance(entry, dict) else ())):
            local = plain_part(tensor) if can_be_weight(tensor) and tensor.numel() > 1 else None
            if local is not None and local.nbytes >= _SMALLEST and not local.is_inference():
                yield Stance(tensor, parameter)


def _is_all_of(view: View, values: Array) -> bool:
    array = view.array
    is_reachable = can_be_weight(array) and (view.layout is None or array.is_cuda)
    return is_reachable and (array.dtype, array.shape, array.stride()) == (
        values.dtype,
        values.shape,
        values.stride(),
    )


@functools.cache
def _install_hook() -> None:
    handle = importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(_before_step)
    handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # another hook may write


def _before_step(
    optimizer: Value, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    # A compiled step runs no hook. Its optimizer is then never noted, and so is copied at once.
    if sys.modules["torch"].compiler.is_compiling() or not _running:
        return None
    for overlap in list(_running):
        overlap.note_optimizer(optimizer)
    closure = args[1] if len(args) > 1 else options.get("closure")
    if closure is None or not _runs_closure_first(optimizer):
        _before_writes()
        return None

    def closure_and_wait() -> object:
        """Under Lightning, the closure holds the forward and backward passes."""
        loss = closure()
        _before_writes()
        return loss

    return args[:1], options | {"closure": closure_and_wait}


def _runs_closure_first(optimizer: Value) -> bool:
    # private: the hooks have no public list
    hooks = len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks) + len(
        optimizer._optimizer_step_pre_hooks
    )
    return hooks == 1 and type(optimizer).__module__.startswith("torch.optim.")


def _before_writes() -> None:
    for overlap in list(_running):
        overlap.before_writes()

"""Reads the tensors of a planned load, and finds the misfits that only they can show."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .._arrays.blocks import Blocks
from .._arrays.memory import Memory
from .._arrays.registry import kind_of
from .._arrays.windows import Window
from .._engine.load import Candidate
from .._errors import IncompatibleError
from .bending.options import Bend, options_for
from .plan import Plan
from .values import valid_text

_Result = TypeVar("_Result")


def read_tensors(candidate: Candidate, plan: Plan, bend: Bend) -> Memory:
    """Raises IncompatibleError with all that does not fit, not just the first."""

    def read() -> Memory:
        memory = candidate.read(plan.blocks)
        plan.misfits += _wrongly_tied(plan, _differing_in(memory, plan))
        plan.misfits += too_large(memory, plan.blocks, plan.paths)
        return memory

    return _unless_misfit(read, candidate, plan, bend)


def check_tensors(candidate: Candidate, plan: Plan, bend: Bend) -> None:
    """Is read_tensors for a load in place. It keeps no tensor, and so leaves too_large to the caller."""

    def check() -> None:
        candidate.check(plan.blocks)
        names = plan.blocks.names
        different = candidate.different([(names[second], names[first]) for first, second in plan.must_match])
        plan.misfits += _wrongly_tied(plan, [pair for pair in plan.must_match if names[pair[1]] in different])

    _unless_misfit(check, candidate, plan, bend)


def _unless_misfit(ask_host: Callable[[], _Result], candidate: Candidate, plan: Plan, bend: Bend) -> _Result:
    if not plan.misfits:
        try:
            result = ask_host()
        except IncompatibleError:
            # The catalog is slow to send, so it is asked for only now.
            if not _wrong_shapes(candidate, plan):
                raise
        else:
            if not plan.misfits:
                return result
    misfits = _wrong_shapes(candidate, plan) + plan.misfits
    if plan.missing and plan.unexpected and plan.is_strict:
        plan.options.add("rename")
    raise IncompatibleError(
        "\n".join(["the state does not fit:\n  " + "\n  ".join(misfits), *bend.advice(plan.options)])
    )


def _wrong_shapes(candidate: Candidate, plan: Plan) -> list[str]:
    misfits = []
    for path, name, view in zip(plan.paths, plan.blocks.names, plan.blocks.views, strict=True):
        stored, form = candidate.catalog().get(valid_text(name)), view.form
        shape = form.whole_shape
        if stored is None:
            misfits.append(f"{path} is stored as {name!r}, which no rank has written")
        elif (stored.dtype, stored.shape) != (form.dtype, shape):
            there = f"{stored.dtype} {list(stored.shape)}"
            misfits.append(f"{path} is {form.dtype} {list(shape)} here, and {there} in the checkpoint")
            plan.options.update(options_for(stored, form))
    return list(dict.fromkeys(misfits))  # an array may have several blocks


def _differing_in(memory: Memory, plan: Plan) -> list[tuple[int, int]]:
    def staged(index: int) -> memoryview:
        size = plan.blocks.views[index].form.size
        return memoryview(memory.bytes_at(plan.blocks.positions[index], size) if size else b"\0").cast("B")

    return [(first, second) for first, second in plan.must_match if staged(first) != staged(second)]


def _wrongly_tied(plan: Plan, differing: list[tuple[int, int]]) -> list[str]:
    return [
        f"{plan.paths[second]} is tied to {plan.paths[first]} here, and differs from it in the checkpoint"
        for first, second in differing
    ]


def too_large(memory: Memory, blocks: Blocks, paths: Sequence[str]) -> list[str]:
    """A cast must not turn a number into infinity."""
    misfits = []
    for path, view, position in zip(paths, blocks.views, blocks.positions, strict=True):
        if isinstance(view, Window) and view.limit and view.form.size:
            largest = kind_of(view.array).largest_finite(memory, view, position)
            if largest > view.limit:
                misfits.append(
                    f"{path} holds {largest:g} in the checkpoint, which is too large for {view.array.dtype}"
                )
    return misfits

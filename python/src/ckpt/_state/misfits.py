"""Reads the tensors of a planned load, and finds the misfits that only they can show."""

from .._arrays.memory import Memory
from .._arrays.registry import kind_of
from .._arrays.windows import Window
from .._engine.load import Candidate
from .._errors import IncompatibleError
from .bending.options import Bend, options_for
from .plan import Plan
from .values import valid_text


def read_tensors(candidate: Candidate, plan: Plan, bend: Bend) -> Memory:
    """Raises IncompatibleError with all that does not fit, not just the first."""
    if not plan.misfits:
        try:
            memory = candidate.read(plan.blocks)
        except IncompatibleError:
            # The catalog is slow to send, so it is asked for only now.
            if not _wrong_shapes(candidate, plan):
                raise
        else:
            plan.misfits += _wrongly_tied(memory, plan) + _too_large(memory, plan)
            if not plan.misfits:
                return memory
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


def _wrongly_tied(memory: Memory, plan: Plan) -> list[str]:
    def staged(index: int) -> memoryview:
        size = plan.blocks.views[index].form.size
        return memoryview(memory.bytes_at(plan.blocks.positions[index], size) if size else b"\0").cast("B")

    return [
        f"{plan.paths[second]} is tied to {plan.paths[first]} here, and differs from it in the checkpoint"
        for first, second in plan.must_match
        if staged(first) != staged(second)
    ]


def _too_large(memory: Memory, plan: Plan) -> list[str]:
    """A cast must not turn a number into infinity."""
    misfits = []
    for path, view, position in zip(plan.paths, plan.blocks.views, plan.blocks.positions, strict=True):
        if isinstance(view, Window) and view.limit and view.form.size:
            largest = kind_of(view.array).largest_finite(memory, view, position)
            if largest > view.limit:
                misfits.append(
                    f"{path} holds {largest:g} in the checkpoint, which is too large for {view.array.dtype}"
                )
    return misfits

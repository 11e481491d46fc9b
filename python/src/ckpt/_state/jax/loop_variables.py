"""The variables that the trainer's loop carries from one step to the next."""

import dis
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from ..values import Value

_OURS = str(Path(__file__).parents[2])
_SCOPES = ("FAST", "NAME", "GLOBAL", "DEREF")


def carried() -> dict[str, Value]:
    """Returns those that the loop's body reads, and later sets. Call it while the loop asks for a step."""
    frame = _loop_frame()
    names = _carried_names(frame) if frame else []
    if not (frame and names):
        return {}
    own = frame.f_locals
    found = {name: own[name] if name in own else frame.f_globals.get(name) for name in names}
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # before Python 3.13 it is a copy, which would keep this step's arrays alive
    return found


def _loop_frame() -> FrameType | None:
    """Passes over generators, such as a progress bar's."""
    frame = inspect.currentframe()
    while frame and (
        frame.f_code.co_filename.startswith(_OURS) or frame.f_code.co_flags & inspect.CO_GENERATOR
    ):
        frame = frame.f_back
    return frame


def _carried_names(frame: FrameType) -> list[str]:
    instructions = list(dis.get_instructions(frame.f_code))
    current = sum(each.offset <= frame.f_lasti for each in instructions) - 1
    loop = next(each for each in instructions[current:] if each.opname not in ("GET_ITER", "EXTENDED_ARG"))
    if loop.opname != "FOR_ITER":
        return []
    uses = [use for each in instructions if loop.offset < each.offset < loop.argval for use in _uses(each)]
    first = {name: verb for verb, name in reversed(uses)}
    return sorted({name for verb, name in uses if verb == "STORE" and first[name] == "LOAD"})


def _uses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """One instruction may have two, as STORE_FAST_LOAD_FAST does."""
    words = instruction.opname.split("_")
    if any(scope in words for scope in _SCOPES) and "CLEAR" not in words:  # as a comprehension begins
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        yield from zip((word for word in words if word in ("LOAD", "STORE")), names, strict=False)

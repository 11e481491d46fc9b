"""Which differences a load may pass over, and what to tell a user who has not allowed them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from ..._arrays.view import Form
from ..._arrays.windows import is_float
from ..._engine.load import Stored
from ..._errors import UsageError
from ..._types import Rename

Option = Literal["strict", "rename", "cast", "resize"]

_ADVICE: dict[Option, str] = {
    "strict": "strict=False fills only what both have",
    "rename": 'rename={"stored.path": "path.here"} follows what has moved',
    "cast": "cast=True converts float types",
    "resize": "resize=True fills the block that both shapes share, and transposes nothing",
}


@dataclass(frozen=True)
class Bend:
    """The options of load. By default nothing bends."""

    strict: bool = True
    cast: bool = False
    resize: bool = False
    rename: Rename | None = None

    def __post_init__(self) -> None:
        for name in ("strict", "cast", "resize"):
            if not isinstance(getattr(self, name), bool):
                raise UsageError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if isinstance(self.rename, Mapping):
            for old, new in self.rename.items():
                if not (isinstance(old, str) and isinstance(new, str | None)):
                    raise UsageError(f"rename maps a path to a path or None, not {old!r} to {new!r}")
        elif not (self.rename is None or callable(self.rename)):
            raise UsageError(f"rename must be a mapping or a function, not {self.rename!r}")

    @property
    def changes_tensors(self) -> bool:
        return self.cast or self.resize

    def converts(self, stored: Stored, form: Form) -> bool:
        """Reports whether the two differ, and only as the options allow."""
        needed = options_for(stored, form)
        return bool(needed) and not self.lacking(needed)

    def lacking(self, options: Collection[Option]) -> list[Option]:
        given = {"strict": not self.strict, "cast": self.cast, "resize": self.resize, "rename": False}
        return [option for option in _ADVICE if option in options and not given[option]]

    def advice(self, options: Collection[Option]) -> list[str]:
        """Returns the last line of an error, if any of those options is still to be given."""
        hints = [_ADVICE[option] for option in self.lacking(options)]
        return [f"If the change is meant: with load(), {'; '.join(hints)}."] if hints else []


def options_for(stored: Stored, form: Form) -> list[Option]:
    """Returns those that make stored fit the form. There are none if it fits, or if it never can."""
    needed: list[Option] = []
    if stored.dtype != form.dtype:
        if not (is_float(stored.dtype) and is_float(form.dtype)):
            return []
        needed.append("cast")
    if stored.shape != form.whole_shape:
        if len(stored.shape) != len(form.whole_shape):
            return []
        needed.append("resize")
    return [] if form.packed else needed

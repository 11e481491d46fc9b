"""Tells whether a tensor has changed since a step's end.

Without a checksum it misses a write through .data or a custom kernel that changes no sampled element.
With one it misses a write that is undone between two looks, and under FSDP2 no backward pass gives a
look. That is why overlap is not the default.
"""

import sys
from collections.abc import Sequence
from typing import Any

from .._arrays.torch import KIND, plain_part
from .._arrays.view import Array

_SAMPLES = 16  # elements


class Stance:
    """How one of an optimizer's tensors stands at a step's end."""

    def __init__(self, tensor: Array, parameter: Array) -> None:
        self.parameter = parameter  # the tensor itself, or the one whose state it is
        self._tensor = tensor
        local = plain_part(tensor)
        assert local is not None
        # It keeps the memory alive if the trainer gives the tensor another.
        self.values = local.detach()
        self._marks = self._current_marks()
        self._sample: Array | None = None
        self._checksum: bytes | None = None
        self._has_differed = False
        self._hook: Any = None

    def _current_marks(self) -> object:
        local = plain_part(self._tensor)
        # private: _version is the only sign of a write in place
        marks = self._tensor._version, self.values._version, self.values.data_ptr()
        return marks, local is not None and local.data_ptr()

    def has_moved(self) -> bool:
        """Sees new or freed memory, and the writes that PyTorch counts. Those through .data it does not."""
        return self._current_marks() != self._marks

    def take_sample(self) -> None:
        """It costs next to nothing, and shows a write to the whole tensor."""
        self._sample = _sample(self.values)

    def differs_from(self, values: Array) -> bool:
        """Goes by the checksum, or else by the sample."""
        if self._checksum is not None:
            return KIND.checksums([values]) != [self._checksum]
        return self._sample is not None and not self._sample.cpu().equal(_sample(values))

    def begin_watch(self) -> None:
        """Also looks in each backward pass: adversarial training, for one, undoes its writes by the step."""
        if self._tensor is self.parameter and self.parameter.requires_grad:
            look = sys.modules["torch"].utils.hooks.unserializable_hook(lambda _: self._look())
            self._hook = self.parameter.register_hook(look)

    def end_watch(self) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None

    def has_changed_unseen(self) -> bool:
        """Reports whether the watch has found a write that has_moved does not show."""
        self._look()
        return self._has_differed and not self.has_moved()

    def _look(self) -> None:
        torch = sys.modules["torch"]
        if torch.compiler.is_compiling() or (
            self.values.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return
        if not (self._has_differed or self.has_moved()):
            self._has_differed = self.differs_from(self.values)

    @staticmethod
    def take_checksums(stances: Sequence["Stance"]) -> None:
        if not stances:  # the trainer may not use PyTorch
            return
        for stance, checksum in zip(stances, KIND.checksums([s.values for s in stances]), strict=True):
            stance._checksum = checksum


def _sample(values: Array) -> Array:
    torch, gap = sys.modules["torch"], (values.numel() - 1) // (_SAMPLES - 1)
    if values.is_contiguous():
        return values.as_strided((_SAMPLES,), (gap,)).clone().view(torch.uint8)
    return values.take(torch.arange(_SAMPLES, device=values.device) * gap).view(torch.uint8)

"""Tells whether a tensor has changed since a step's end."""

import sys
from collections.abc import Sequence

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
        self._sample = _sample(self.values) if self.values.is_contiguous() else None

    def differs_from(self, values: Array) -> bool:
        """Goes by the checksum, or else by the sample."""
        if self._checksum is not None:
            return KIND.checksums([values]) != [self._checksum]
        return self._sample is not None and not self._sample.cpu().equal(_sample(values))

    @staticmethod
    def take_checksums(stances: Sequence["Stance"]) -> None:
        for stance, checksum in zip(stances, KIND.checksums([s.values for s in stances]), strict=True):
            stance._checksum = checksum


def _sample(values: Array) -> Array:
    spread = values.as_strided((_SAMPLES,), ((values.numel() - 1) // (_SAMPLES - 1),))
    return spread.clone().view(sys.modules["torch"].uint8)

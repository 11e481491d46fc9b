"""What a checkpoint records of where training stands."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import SupportsFloat, SupportsIndex

from .._errors import UsageError
from .._types import Message, parse_metrics


@dataclass
class Status:
    """Where training stands. It is checked only within a save, where all ranks hear of a mistake."""

    step: SupportsIndex
    epoch: SupportsIndex = 0
    metrics: Mapping[str, SupportsFloat] | None = None
    labels: Mapping[str, str] | None = None

    def frozen(self) -> "Status":
        """Checks it now, and returns a copy that later changes to its values do not reach."""
        message = self.message()
        return Status(message["step"], message["epoch"], parse_metrics(message), message["labels"])

    def message(self) -> Message:
        step, epoch = operator.index(self.step), operator.index(self.epoch)
        if not (0 <= step < 2**63 and 0 <= epoch < 2**63):
            raise UsageError(f"step {step} and epoch {epoch} must be counts from 0")
        metrics, labels = dict(self.metrics or {}), dict(self.labels or {})
        for text in (*metrics, *labels, *labels.values()):
            if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                raise UsageError(f"the names of metrics, and labels, must be valid text, not {text!r}")
        # As text, since JSON has no NaN.
        numbers = {name: str(_to_float(value)) for name, value in metrics.items()}
        return {"step": step, "epoch": epoch, "metrics": numbers, "labels": labels}


def _to_float(value: SupportsFloat) -> float:
    return float(value.detach() if hasattr(value, "detach") else value)

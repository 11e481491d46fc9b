"""What a trainer finds in its own state, as package health, in Go, takes it."""

from collections.abc import Mapping

from .._types import Message

Finding = Message


def drifted(drifts: Mapping[str, int]) -> list[Finding]:
    """Takes, by the name of a tensor, a rank whose replica differs from the one that is stored."""
    return [
        {"severity": "suspect", "name": name, "rank": rank, "differs": True} for name, rank in drifts.items()
    ]


def not_finite(name: str, nans: int, infinities: int, values: int) -> Finding:
    return {"severity": "diverged", "name": name, "nans": nans, "infinities": infinities, "values": values}


def noted(severity: str, name: str, note: str) -> Finding:
    return {"severity": severity, "name": name, "note": note}

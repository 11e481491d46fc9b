"""Gradient scalers. Once every forward pass overflows, one skips every step, and the weights stay finite."""

from .._arrays.lookup import derives_from
from .._engine.findings import Finding, noted
from .values import Value

# Each skipped step halves the scale, which starts at 2**16.
_SUSPECT_SCALE, _DIVERGED_SCALE = 2.0**-8, 2.0**-24


def find_collapse(objects: dict[str, Value]) -> list[Finding]:
    """Takes objects of any sort, by their paths."""
    findings = []
    for path, value in objects.items():
        state = value.state_dict() if derives_from(type(value), "torch.amp", "GradScaler") else {}
        if state and state["_growth_tracker"] == 0 and state["scale"] < _SUSPECT_SCALE:
            severity = "diverged" if state["scale"] < _DIVERGED_SCALE else "suspect"
            findings.append(
                noted(severity, path, f"skips every step, and its scale has fallen to {state['scale']:.3g}")
            )
    return findings

"""Write the pickles that the tests read into the directory given.

They have the shapes that paddle.save produces. expected.json holds what NumPy
says each array of the state dictionary contains.
"""

import collections
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np

DTYPES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}


class Reduced:
    """Pickles as a call, the way Paddle pickles its tensors."""

    def __init__(self, function: object, *args: object) -> None:
        """Hold the call."""
        self.call = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        """Return the call."""
        return self.call


def main(out: Path) -> None:
    """Write one pickle for each protocol, and what they hold."""
    grid = np.arange(-12, 12).reshape(2, 3, 4) * 1.25
    weights = grid.astype("float32")
    top = {name: abs(grid).astype(name) for name in DTYPES}
    top |= {
        "every_byte": np.arange(256, dtype="uint8"),
        "empty": np.zeros((0, 3), "float32"),
        "rank0": np.array(2.5, "float32"),
        "column_major": np.asfortranarray(weights),
        "transposed": grid[0].T,
        "tied": weights,
        "tied_too": weights,
        "权重": weights[0, 0],
    }
    state: dict[str, object] = collections.OrderedDict(top)
    state |= {
        "master_weights": {"fc.w_0": weights},
        "layers": [Reduced(tuple, ("linear_0.w_0", weights))],
        "evaluated": Reduced(eval, "data", {"data": weights}),
        "LR_Scheduler": {"last_epoch": 70000, "last_lr": 0.25, "best": np.float64(3)},
        "StructuredToParameterName@@": {"tied": "linear_0.w_0"},
        "misc": (None, True, -(2**40), 2**70, -(2**70), float("inf")),
        "big@@.0": weights.ravel()[:10],
        "big@@.1": weights.ravel()[10:],
        "UnpackBigParamInfor@@": {
            "big": {"OriginShape": (2, 3, 4), "slices": ["big@@.0", "big@@.1"]},
        },
    }
    for protocol in (2, 3, 4):
        (out / f"protocol{protocol}.pdparams").write_bytes(
            pickle.dumps(state, protocol)
        )

    nested = ("master_weights.fc.w_0", "layers.0", "evaluated", "big")
    arrays = top | dict.fromkeys(nested, weights) | {"LR_Scheduler.best": np.array(3.0)}
    expected = {
        name: f"{DTYPES[a.dtype.name]} {list(a.shape)} {a.tobytes().hex()}"
        for name, a in arrays.items()
    }
    (out / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

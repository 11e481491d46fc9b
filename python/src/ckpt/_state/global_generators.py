"""The global random generators of Python, NumPy and PyTorch."""

import base64
import importlib
import importlib.util
import random
import struct
import sys

from .._errors import log
from .values import Node, encode_bytes


def capture() -> Node:
    """Returns the state of the generators whose libraries are in use."""
    version, words, gauss = random.getstate()
    state: Node = {"python": [version, encode_bytes(struct.pack(f"<{len(words)}I", *words)), gauss]}
    if "numpy.random" in sys.modules:
        state["numpy"] = _without_arrays(sys.modules["numpy.random"].get_state(legacy=False))
    torch = sys.modules.get("torch")
    if torch:
        state["torch"] = _encode_tensor(torch.get_rng_state())
    if torch and torch.cuda.is_initialized():
        state["cuda"] = _encode_tensor(torch.cuda.get_rng_state())
    return state


def restore(state: Node) -> None:
    version, text, gauss = state["python"]
    data = base64.b64decode(text)
    random.setstate((version, struct.unpack(f"<{len(data) // 4}I", data), gauss))
    # A library that is not installed has no generator to go wrong.
    if "numpy" in state and importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").set_state(state["numpy"])
    if "torch" in state and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        torch.set_rng_state(_decode_tensor(state["torch"]))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(_decode_tensor(state["cuda"]))
        elif "cuda" in state:
            log.warning("the checkpoint holds a CUDA generator, and there is no GPU to restore it to")


def _without_arrays(value: Node) -> Node:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _encode_tensor(tensor: Node) -> str:
    return encode_bytes(bytes(tensor.tolist()))


def _decode_tensor(text: str) -> Node:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)

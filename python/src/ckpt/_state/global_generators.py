"""The global random generators of Python, NumPy and PyTorch."""

import base64
import importlib
import importlib.util
import random
import struct
import sys

from .._errors import log
from .values import Node, encode_bytes

_NUMBERED_DEVICES = ("cuda", "xpu")


def capture() -> Node:
    """Returns the state of the generators whose libraries are in use."""
    version, words, gauss = random.getstate()
    state: Node = {"python": [version, encode_bytes(struct.pack(f"<{len(words)}I", *words)), gauss]}
    if "numpy.random" in sys.modules:
        state["numpy"] = _without_arrays(sys.modules["numpy.random"].get_state(legacy=False))
    torch = sys.modules.get("torch")
    if torch:
        state["torch"] = _encode_tensor(torch.get_rng_state())
        # The model may be on another GPU than the current one, or on several.
        for name in _NUMBERED_DEVICES:
            library = getattr(torch, name, None)
            if library and library.is_initialized():
                state[name] = _encode_tensor(library.get_rng_state())
                state[f"{name}_all"] = list(map(_encode_tensor, library.get_rng_state_all()))
        if torch.backends.mps.is_available():
            state["mps"] = _encode_tensor(torch.mps.get_rng_state())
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
        for name in (*_NUMBERED_DEVICES, "mps"):
            if name in state:
                _restore_device(torch, name, state)


def _restore_device(torch: Node, name: str, state: Node) -> None:
    library = getattr(torch, name)
    if not (torch.backends.mps if name == "mps" else library).is_available():
        log.warning(
            "the checkpoint holds a generator of %s, and there is no such device to restore it to", name
        )
        return
    for index, text in enumerate(state.get(f"{name}_all", [])[: library.device_count()]):
        library.set_rng_state(_decode_tensor(text), index)
    # Last, since this rank's own GPU may have another number now.
    library.set_rng_state(_decode_tensor(state[name]))


def _without_arrays(value: Node) -> Node:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _encode_tensor(tensor: Node) -> str:
    return encode_bytes(bytes(tensor.tolist()))


def _decode_tensor(text: str) -> Node:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)

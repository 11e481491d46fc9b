"""Flip one bit in the middle of a stored tensor, and print what each named peer's load makes of that."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from bench.peers import PEERS


def outcome(name: str) -> str:
    arrays = {"w": np.random.default_rng(0).standard_normal(1 << 20, dtype=np.float32)}
    peer = PEERS[name](arrays)
    with tempfile.TemporaryDirectory() as folder:
        peer.save(Path(folder))
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        largest = max(files, key=lambda path: path.stat().st_size)
        data = bytearray(largest.read_bytes())
        data[len(data) // 2] ^= 1
        largest.write_bytes(data)
        try:
            loaded = peer.load(Path(folder))
        except BaseException as error:  # noqa: BLE001 (DCP's is no Exception)
            return f"raises {type(error).__name__}"
    return "right values" if np.array_equal(np.asarray(loaded["w"]), arrays["w"]) else "wrong values"


if __name__ == "__main__":
    for peer_name in sys.argv[1:]:
        print(f"{peer_name}: {outcome(peer_name)}")

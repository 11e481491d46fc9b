"""Print as JSON the extra memory, of trainer and agent together, for a load in place and for a long list."""

import argparse
import json
import tempfile

import torch
from bench.peers import extra_mib, restart_peak

import ckpt


def load_in_place(root: str, gib: int) -> float:
    shape, count = (4096, 4096), 16 * gib
    with ckpt.Saver(root) as saver:
        saver.save({str(i): torch.tensor(float(i)).expand(shape) for i in range(count)}, step=1)
    state = {str(i): torch.ones(shape) for i in range(count)}
    before = restart_peak()
    with ckpt.Saver(root) as saver:
        saver.load(state, in_place=True)
        extra = extra_mib(saver, before)
    assert all(tensor.min() == tensor.max() == int(name) for name, tensor in state.items())
    return extra


def save_list(root: str) -> float:
    """The list itself takes 153 MiB."""
    state = {"losses": [i / 7 for i in range(5_000_000)]}
    before = restart_peak()
    with ckpt.Saver(root) as saver:
        saver.save(state, step=1)
        return extra_mib(saver, before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=1)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        in_place = load_in_place(f"{folder}/tensors", parser.parse_args().gib)
        print(
            json.dumps({"load_in_place_mib": round(in_place), "list_mib": round(save_list(f"{folder}/list"))})
        )

"""A stored state loads for good. The archive is written if it is missing, and is never rewritten."""

import collections
import datetime
import random
import shutil
from pathlib import Path

import numpy as np
import torch

import ckpt

ARCHIVE = Path(__file__).parents[2] / "internal/testing/compat/testdata/format2/python.zip"

PLAIN = {
    "containers": [(1, 2), {3}, frozenset([4]), collections.deque([5], 2), range(1, 9, 2), {6: "$"}],
    "maps": [collections.OrderedDict(a=1), collections.Counter("aab"), collections.defaultdict(list, a=[1])],
    "scalars": [float("inf"), 1j, Path("é"), datetime.timedelta(1, 2, 3), b"\xff", bytearray(b"x"), None],
    "typed": [torch.bfloat16, torch.Size([2]), torch.device("cpu"), np.dtype("f2"), np.int16(7)],
}


def new_state(value):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        "array": np.full(2, value, np.complex64),
        "plain": PLAIN if value else None,
    }


def write_archive(root):
    state = new_state(3)
    state["model"].weight.grad = torch.ones(1, 2)
    state["optimizer"].step()
    with ckpt.Saver(root) as saver:
        for _ in saver.steps(state, total=1, every=1):
            random.seed(5)
    shutil.make_archive(ARCHIVE.with_suffix(""), "zip", root)


def test_golden_state_loads(tmp_path):
    if not ARCHIVE.exists():
        write_archive(tmp_path / "new")
        raise AssertionError(f"{ARCHIVE} was missing, and has been written")
    shutil.unpack_archive(ARCHIVE, tmp_path)
    state = new_state(0)
    with ckpt.Saver(tmp_path) as saver:
        drawn = [random.random() for _ in saver.steps(state, total=2, every=1)]
    assert drawn == [random.Random(5).random()]
    weight = state["model"].weight
    assert weight.tolist() == [[2.5, 2.5]]
    assert state["optimizer"].state[weight]["momentum_buffer"].tolist() == [[1, 1]]
    assert state["array"].tolist() == [3, 3]
    assert repr(state["plain"]) == repr(PLAIN)


def new_trainer():
    """Its step 3 is within an epoch and an accumulation, after a layer was unfrozen. No sum is rounded."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False))
    for weight in model.parameters():
        torch.nn.init.ones_(weight)
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-4, momentum=0.5)
    data = ckpt.Batches(torch.utils.data.DataLoader(torch.arange(1.0, 6).view(5, 1)))
    return {"model": model, "optimizer": optimizer, "data": data}


def train(root, total):
    state = new_trainer()
    with ckpt.Saver(root) as saver:
        steps = saver.steps(state, total)
        first = steps.step
        for step in steps:
            state["model"](next(state["data"])).sum().backward()
            if step % 2:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            if step == 1:
                state["model"][0].requires_grad_(True)
    return first, [weight.item() for weight in state["model"].parameters()]


def test_golden_training_goes_on(tmp_path):
    archive = ARCHIVE.with_name("training.zip")
    if not archive.exists():
        train(tmp_path / "new", 3)
        shutil.make_archive(archive.with_suffix(""), "zip", tmp_path / "new")
        raise AssertionError(f"{archive} was missing, and has been written")
    shutil.unpack_archive(archive, tmp_path / "golden")
    assert train(tmp_path / "golden", 6) == (3, train(tmp_path / "unbroken", 6)[1])

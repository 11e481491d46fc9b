"""Runs the manual's two snippets, given as arguments, each as a first run and as a restart."""

# ruff: noqa: S102

import sys

import torch
import torch.distributed.checkpoint as dcp  # noqa: F401 (a snippet uses it)

import ckpt

loop, distributed = sys.argv[1:]

model = torch.nn.Linear(1, 1)
torch.nn.init.zeros_(model.bias)
trained = []


def train(step: int) -> float:
    trained.append(step)
    model.bias.data += 1
    return 0.5


for steps in (1500, 2000):  # noqa: B007 (the snippet uses it)
    exec(loop.replace("s3://bucket/", ""))
assert trained == [*range(1500), *range(1000, 2000)]
assert model.bias.item() == 2000

store, step, state = ckpt.Store("dcp"), 7, {"w": torch.ones(3)}
save, restore = distributed.split("\n\n")
exec(save)
state["w"].zero_()
exec(restore)
assert state["w"].tolist() == [1, 1, 1]
print("ok")

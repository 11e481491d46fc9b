"""The worker of worker_test.go, in Python. Only with overlap does it need PyTorch."""

import json
import os
import signal
import types

import numpy as np

import ckpt

signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # it ends when nobody listens
spec = types.SimpleNamespace(**json.loads(os.environ["CKPT_SOAK_SPEC"]))


def weights_at(step):
    weights = np.arange(300_000, dtype=np.float32)
    weights[:1000] += step
    return weights


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


def note(event):
    if event.kind == "save" and event.error is None:
        say("saved", event.step)


weights = weights_at(0)
state = {"weights": weights, "own": spec.Rank}
optimizer = None
if spec.Overlap:
    import torch

    state["weights"] = torch.from_numpy(weights)
    state["weights"].grad = torch.from_numpy(weights_at(0) - weights_at(1))
    optimizer = state["optimizer"] = torch.optim.SGD([state["weights"]], lr=1)

os.environ["CKPT_MEMORY_ADDRESS"] = "127.0.0.1"
saver = ckpt.Saver(
    spec.Root,
    keep=ckpt.Keep(last=spec.KeepLast),
    ranks=ckpt.Ranks(spec.Rank, spec.WorldSize, spec.Launch),
    compress=spec.Compress,
    incremental=spec.Incremental,
    max_chain=3,
    cache_dir=spec.CacheDir or None,
    events=note,
    memory_dir=spec.MemoryDir or None,
    memory_copies=spec.MemoryCopies,
)
steps = saver.steps(
    state,
    2**31,
    every=spec.Every,
    background=spec.Async or spec.Overlap,
    overlap=spec.Overlap,
    in_place=spec.InPlace,
    max_failed_saves=2**31,
)
assert np.array_equal(weights, weights_at(steps.step)) and state["own"] == spec.Rank + steps.step
say("loaded", steps.step, saver._session.host.agent.pid)
for _ in steps:
    if optimizer:
        optimizer.step()
    else:
        weights[:1000] += 1
    state["own"] += 1

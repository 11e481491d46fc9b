"""One rank of test_distributed.py: RENDEZVOUS RANK SIZE CASE..."""

import contextlib
import functools
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import runs
import torch
import torch.distributed as dist
from bending_ranks import save_first_stage, warm_start  # noqa: F401 (cases)
from rig import stored_names
from runs import assert_resumes, assert_same, mlp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ckpt
from ckpt._engine import window

RANK, SIZE = int(sys.argv[2]), int(sys.argv[3])

State = dict[str, Any]


def train(state: State, width: int) -> None:
    state["optimizer"].zero_grad()
    state["model"](torch.randn(4, width)).square().sum().backward()
    state["optimizer"].step()


def whole(state: State) -> State:
    """Returns a copy of the model's and the optimizer's tensors, gathered from all ranks."""
    tensors = dict(state["model"].state_dict())
    for index, entry in state["optimizer"].state_dict()["state"].items():
        tensors |= {f"{index}.{key}": value for key, value in entry.items()}
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).clone() for name, t in tensors.items()}


def new_fsdp(seed: int, sharded: bool = True) -> State:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1024, 8191), nn.Linear(8191, 1))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def fsdp_save() -> None:
    state = new_fsdp(1)
    train(state, 1024)
    with ckpt.Saver("root") as saver:
        saver.save(state, step=1)
    tensors = whole(state)
    if RANK == 0:
        torch.save(tensors, "want.pt")


def fsdp_load() -> None:
    state, want = new_fsdp(2), torch.load("want.pt")
    with ckpt.Saver("root") as saver:
        checkpoint = saver.load(state)
        io = Path(f"/proc/{saver._session.host.agent.pid}/io")
        if io.exists():
            assert checkpoint and 0.95 < int(io.read_text().split()[1]) / (checkpoint.bytes / SIZE) < 1.35
    assert_same(whole(state), want)
    train(state, 1024)

    plain = new_fsdp(3, sharded=False)
    ckpt.Reader("root").load(plain)
    assert_same(whole(plain), want)


def ddp() -> None:
    def make(seed: int) -> State:
        torch.manual_seed(seed + RANK)
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
        return {
            "optimizer": torch.optim.Adam(model.parameters()),
            "model": model,
            "local": nn.Linear(1, 1, False),
        }

    original, resumed = make(10), make(20)
    train(original, 3)
    with ckpt.Saver("ddp") as saver:
        saver.save(original, step=1, background=True)
        train(original, 3)
        saver.load(resumed, generators=True)
        train(resumed, 3)
    assert_same(whole(resumed), whole(original))
    assert_same(resumed["local"].weight, original["local"].weight)
    ckpt.Reader("ddp").load({"model": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))})


def overlap_and_in_place():
    def make(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    for wrap in (nn.parallel.DistributedDataParallel, new_sharded):
        state, loaded, wanted = make(wrap), make(wrap), {}
        with ckpt.Saver(f"late-{wrap.__name__}") as saver, mock.patch.object(window, "SLOT_SIZE", 300_000):
            for step in saver.steps(state, 5, every=1, overlap=True):
                train(state, 512)
                wanted[step + 1] = whole(state)
            host = saver._session.host
            assert host.late_copy and host.memory.size <= 14 << 20  # of 24 MiB
            for step in (3, 4):
                saver.load(loaded, number=f"step={step}", in_place=True)
                assert_same(whole(loaded), wanted[step])


def resumes(name, make_optimizer, make_step, wrap=nn.parallel.DistributedDataParallel, **options):
    def trainer():
        model = wrap(mlp())
        optimizer = make_optimizer(list(model.parameters()))
        torch.manual_seed(RANK)

        def result():
            moments = [optimizer.state[p]["exp_avg"] for p in model.parameters() if p in optimizer.state]
            return [t.to_local() if isinstance(t, DTensor) else t for t in (*model.parameters(), *moments)]

        return (
            {"model": model, "optimizer": optimizer},
            functools.partial(make_step, model, optimizer),
            result,
        )

    assert_resumes(Path(name), trainer, stops=(1, 5), **options)


def plain_step(model, optimizer, _):
    runs.train(model, optimizer)


def accumulating_step(model, optimizer, number):
    with model.no_sync() if number % 3 != 2 and hasattr(model, "no_sync") else contextlib.nullcontext():
        runs.backward(model)
    if number % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()


def averaging_step(model, optimizer, _):
    """The weights are the same on all ranks, and the moments are not."""
    runs.train(model.module, optimizer)
    for parameter in model.parameters():
        dist.all_reduce(parameter.data.div_(SIZE))


def new_zero(parameters):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.05)


def new_sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))


def optimizers():
    resumes("reversed", lambda parameters: torch.optim.Adam(parameters[:: 1 - 2 * RANK]), plain_step)
    assert not any(name.startswith("rank-") for name in stored_names(Path("reversed/broken"), 1))
    resumes("averaging", torch.optim.Adam, averaging_step)
    resumes("accumulating", torch.optim.Adam, accumulating_step)
    resumes("accumulating shards", torch.optim.Adam, accumulating_step, new_sharded)
    resumes("shards", torch.optim.Adam, plain_step, new_sharded)
    assert not any(".grad" in name for name in stored_names(Path("shards/unbroken"), 8))
    resumes("zero", new_zero, plain_step)


def zero_from_other_ranks():
    model = nn.parallel.DistributedDataParallel(mlp())
    optimizer = new_zero(list(model.parameters()))
    with ckpt.Saver("zero/unbroken") as saver:
        saver.load({"model": model, "optimizer": optimizer})
    own = optimizer.optim.param_groups[0]["params"]
    assert own and all(optimizer.optim.state[parameter]["step"] == 8 for parameter in own)


def buckets():
    """On three ranks, a sum depends on where in its bucket a gradient lies."""
    small = functools.partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=1e-4)
    resumes("buckets", torch.optim.Adam, plain_step, small)
    resumes(
        "accumulated buckets",
        torch.optim.Adam,
        accumulating_step,
        functools.partial(small, gradient_as_bucket_view=True),
        rolls_back=False,  # DDP cannot go back to the buckets of its very first all-reduce
    )


def hidden_state():
    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("copies", "shards")))
    model.set_requires_all_reduce(False)
    with ckpt.Saver("hidden") as saver:
        with pytest.raises(ckpt.UsageError, match="only FSDP can see"):
            for step in saver.steps({"model": model}, 9):
                assert step == 0
                runs.backward(model)
        with pytest.raises(ckpt.UsageError, match="FSDP1.*ckpt.dcp"):
            saver.save({"model": FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))}, step=1)


def placements() -> None:
    mesh, values = init_device_mesh("cpu", (SIZE,)), torch.arange(15.0).reshape(3, 5)
    own_mesh = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("stages", "own"))["own"]
    saved = {
        "columns": distribute_tensor(values, mesh, [Shard(1)]),
        "replicated": distribute_tensor(values, mesh, [Replicate()]),
        "few_rows": distribute_tensor(values[:1].cdouble(), mesh, [Shard(0)]),
        "stage": DTensor.from_local(values + RANK, own_mesh, [Shard(0)]),
    }
    loaded = {
        "columns": distribute_tensor(values * 0, mesh, [Shard(0)]),
        "replicated": distribute_tensor(values * 0, mesh, [Shard(1)]),
        "few_rows": distribute_tensor(values[:1].cdouble() * 0, mesh, [Replicate()]),
        "stage": DTensor.from_local(values * 0, own_mesh, [Shard(0)]),
    }
    with ckpt.Saver("placements") as saver:
        saver.save(saved, step=1)
        saver.load(loaded)
        with pytest.raises(ckpt.UsageError, match="Partial"):
            saver.save({"sum": DTensor.from_local(values, mesh, [Partial()])}, step=2)
    for key, tensor in saved.items():
        assert_same(loaded[key].full_tensor(), tensor.full_tensor())
    with (
        ckpt.Saver(f"alone-{RANK}", ranks=ckpt.Ranks()) as saver,
        pytest.raises(ckpt.UsageError, match="2 ranks"),
    ):
        saver.save({"half": saved["columns"]}, step=1)


def saves_to_memory() -> None:
    """Each rank is a host. With copies, rank 1's is wiped."""

    def train_until(root, crash_at, copies):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(mlp())
        state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        torch.manual_seed(RANK)
        options = {"memory_dir": f"{root}-host-{RANK}", "memory_copies": copies}
        with contextlib.suppress(ZeroDivisionError), ckpt.Saver(root, **options) as saver:
            steps = saver.steps(state, 9, every=4, memory_every=1, background=False)
            for step in steps:
                if step == crash_at:
                    saver.wait()
                    dist.barrier()
                    raise ZeroDivisionError
                train(state, 4)
        return steps.resumed and (steps.resumed.step, steps.resumed.source), whole(state)

    os.environ["CKPT_MEMORY_ADDRESS"] = "127.0.0.1"
    want = train_until("unbroken", None, 0)[1]
    for copies, source in ((0, "store"), (1, "peer" if RANK == 1 else "memory")):
        train_until(f"copies-{copies}", 6, copies)
        if copies and RANK == 1:
            shutil.rmtree(f"copies-1-host-{RANK}")
        resumed, got = train_until(f"copies-{copies}", None, copies)
        assert resumed == (6, source)
        assert_same(got, want)

    # Rank 0 stages a step that rank 1 cannot, and the store is empty: that must leave no trace.
    train_until("damaged", 3, 1)
    dist.barrier()
    for file in Path(f"damaged-host-{RANK}").glob("*/*/*.slot.1.*/[0-9a-f]*"):
        if file.read_bytes().startswith(b"{"):
            file.write_bytes(file.read_bytes().swapcase())
    resumed, got = train_until("damaged", None, 1)
    assert resumed is None
    assert_same(got, want)


def sigterm() -> None:
    with pytest.raises(ckpt.Stopped) as stopped, ckpt.Saver("sigterm") as saver:
        for step in saver.steps({}, 10**9):
            dist.all_reduce(torch.ones(1))
            if (RANK, step) == (1, 30):
                signal.raise_signal(signal.SIGTERM)
    assert ckpt.Reader("sigterm").list()[0].step == stopped.value.step > 30


dist.init_process_group("gloo", init_method=sys.argv[1], rank=RANK, world_size=SIZE)
for case in sys.argv[4:]:
    globals()[case]()
dist.destroy_process_group()

"""One rank of test_health.py: RENDEZVOUS RANK SIZE CASE..."""

import math
import random
import sys

import pytest
import torch
import torch.distributed as dist
from runs import assert_same, mlp, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import ckpt

RANK, SIZE = int(sys.argv[2]), int(sys.argv[3])


def new_ddp():
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(mlp())
    torch.manual_seed(RANK)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def assert_flips_are_outvoted(root, state, tensors, rounds):
    """tensors() gives this rank's part of each replica, by its stored name."""
    rng = random.Random(0)
    with ckpt.Saver(root, compress=True, incremental=True, cache_dir=f"{root}-cache") as saver:
        assert saver.save(state, step=0).unhealthy is None
        want = {name: tensor.clone() for name, tensor in tensors().items()}
        for name in rounds * sorted(want):
            victim, data = rng.randrange(SIZE), tensors()[name].view(-1).view(torch.uint8)
            place, bit = rng.random(), 1 << rng.randrange(8)
            if victim == RANK:
                data[int(place * len(data))] ^= bit
            saved = saver.save(state, step=1)
            assert saved.unhealthy == f"{name} differs on rank {victim} from the replica that is stored"
            assert saver.load(state).number == saved.number
            assert_same(tensors(), want)


def flips():
    state = new_ddp()
    train(*state.values())
    state["table"] = ckpt.Replicated(torch.arange(1000).to(torch.bfloat16))
    state["dtensor"] = distribute_tensor(torch.ones(99), init_device_mesh("cpu", (SIZE,)), [Replicate()])

    def tensors():
        found = {"table": state["table"].value, "dtensor": state["dtensor"].to_local()}
        for name, weight in state["model"].module[2].named_parameters():
            found[f"model.2.{name}"] = weight.data
            found |= {
                f"optimizer.state.model.2.{name}.{key}": v
                for key, v in state["optimizer"].state[weight].items()
            }
        return found

    assert_flips_are_outvoted("flips", state, tensors, rounds=2)


def hybrid_shards():
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (SIZE // 2, 2), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), mesh=mesh)
    with torch.no_grad():
        assert_flips_are_outvoted(
            "hybrid",
            {"model": model},
            lambda: {f"model.{k}": v.to_local() for k, v in model.named_parameters()},
            rounds=3,
        )


def by_design():
    state = new_ddp() | {
        "own": ckpt.Replicated([torch.full((size,), float(RANK > 0)) for size in (1, 5, 500)])
    }
    state["model"].module.register_buffer("seen", torch.randn(100))
    with ckpt.Saver("design") as saver:
        assert saver.save(state, step=1).unhealthy is None
        saver.load(state)
    assert not any(values.any() for values in state["own"].value)


def one_rank_fails():
    with ckpt.Saver("fails") as saver:
        with pytest.raises(ckpt.Error, match="odd is"):
            saver.save(new_ddp() | {"odd": object() if RANK == 1 else 0}, step=1)
        assert saver.save(new_ddp(), step=2).unhealthy is None


def heals():
    state, attempts = new_ddp(), []
    state["own"] = nn.Linear(1, 1)
    with ckpt.Saver("heals", keep=ckpt.Keep(last=1)) as saver:
        steps = saver.steps(state, 30, every=5, on_diverged=lambda n: attempts.append((steps.step, n)))
        for step in steps:
            train(state["model"], state["optimizer"])
            if (RANK, step, attempts) == (2, 12, []):
                state["own"].bias.data[0] = math.nan
    assert (attempts, steps.step) == ([(10, 1)], 30)
    assert state["own"].bias.isfinite()


dist.init_process_group("gloo", init_method=sys.argv[1], rank=RANK, world_size=SIZE)
for case in sys.argv[4:]:
    globals()[case]()
dist.destroy_process_group()

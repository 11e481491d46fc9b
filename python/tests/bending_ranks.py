"""Cases of distributed_ranks.py: what two ranks saved warm-starts a changed model on three."""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from runs import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import ckpt

WIDTH, OLD_WORDS, NEW_WORDS = 512, 12_001, 15_001
CHUNK = 4 << 20  # the most that one checksum covers, and so the least that can be read
OPTIONS = {"strict": False, "cast": True, "resize": True, "rename": {"model.head": "model.out"}}


def build(layers, words, head, width=WIDTH, dtype=torch.float32):
    body = nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers)))
    parts = {
        "embed": nn.Embedding(words, width),
        "first": nn.Linear(width, 5),
        "body": body,
        head: nn.Linear(5, words),
    }
    return nn.Sequential(OrderedDict(parts)).to(dtype)


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.body, model):
        fully_shard(part, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def with_zero(model):
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    return {"model": nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}


def train(model, optimizer, words):
    model(torch.arange(0, words, words // 7)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def tensors_of(model, optimizer):
    """Yields each parameter's name with its weights, and then with its moments."""
    for name, parameter in model.named_parameters():
        entry = optimizer.state.get(parameter, {})
        yield name, "weight", parameter.detach()
        yield from ((name, key, entry[key]) for key in ("exp_avg", "exp_avg_sq") if key in entry)


def bytes_read():
    """It counts the agents that have ended, too."""
    return int(Path("/proc/self/io").read_text().split()[1]) if Path("/proc/self/io").exists() else None


def save_first_stage():
    torch.manual_seed(0)
    state, small = sharded(build(1, OLD_WORDS, "head")), with_zero(build(1, 20, "head", 4))
    train(**state, words=OLD_WORDS)
    train(**small, words=20)
    for root, each in (("stage", state), ("zero stage", small)):
        with ckpt.Saver(root) as saver:
            saver.save(each, step=1)
    whole = {(name, key): tensor.full_tensor().bfloat16() for name, key, tensor in tensors_of(**state)}
    if dist.get_rank() == 0:
        torch.save(whole, "stage.pt")


def warm_start():
    rank, old = dist.get_rank(), torch.load("stage.pt", mmap=True)
    reader = ckpt.Reader("stage", ranks=ckpt.Ranks.from_torch())
    for device in ("cpu", "meta"):
        torch.manual_seed(rank if device == "meta" else 1)
        with torch.device(device):
            model = build(2, NEW_WORDS, "out", dtype=torch.bfloat16)
        state = sharded(model)
        fresh = {name: p.to_local().detach().clone() for name, p in model.named_parameters()}

        before = bytes_read()
        loaded = reader.load(state, **OPTIONS)
        after, share = bytes_read(), 0
        new = ["model.body.1.weight", "model.body.1.bias"]
        assert (loaded.missing, loaded.unexpected) == (
            [*new, *(f"optimizer.state.{name}" for name in new)],
            [],
        )

        checked = 0
        for name, key, tensor in tensors_of(**state):
            got, rows = tensor.to_local(), -(-len(tensor) // 3)
            stored = old.get((name.replace("out.", "head."), key), got[:0])[rank * rows :][:rows]
            assert_same(got[: len(stored)], stored)
            rest = got[len(stored) :]
            if key != "weight":
                assert not rest.any()
            elif device == "cpu":
                assert_same(rest, fresh[name][len(stored) :])
            else:
                assert rest.isfinite().all() and rest.abs().le(7).all() and (rest.any() or not rest.numel())
            share, checked = share + 4 * stored.numel(), checked + 1
        assert checked == len(old) + len(new)
        # A share of each of the three large tensors starts and ends within chunks.
        assert before is None or share <= after - before < share + 3 * CHUNK < 0.6 * loaded.bytes

        gathered = model.embed.weight.full_tensor()[:3].detach()
        seen = []
        model.embed.register_forward_hook(lambda layer, *_, seen=seen: seen.append(layer.weight[:3].clone()))
        train(**state, words=NEW_WORDS)
        assert_same(seen, [gathered])  # what FSDP gathers is what was loaded

    state = with_zero(build(2, 24, "out", 4).double())
    ckpt.Reader("zero stage", ranks=reader.ranks).load(state, **OPTIONS)
    train(**state, words=24)
    inner = state["optimizer"].optim
    for name, parameter in state["model"].module.named_parameters():
        assert parameter not in inner.state or inner.state[parameter]["step"] == (
            1 if "body.1" in name else 2
        )

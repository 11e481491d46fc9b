"""Trains with FSDP2, and saves through torch.distributed.checkpoint. Kill it, and run it again.

torchrun --standalone --nproc-per-node 2 examples/dcp/train.py runs/dcp
"""

import argparse
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt.dcp


def train(saver: ckpt.Saver, steps: int) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 31), torch.nn.ReLU(), torch.nn.Linear(31, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def get_state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    reader = ckpt.dcp.StorageReader(saver)
    if reader.has_checkpoint():
        state = get_state()
        dcp.load(state, storage_reader=reader)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step = reader.loaded.step if reader.loaded else 0

    saving_group = dist.new_group(backend="gloo")  # async_save talks on a thread of its own
    saving: Any = Future()
    saving.set_result(None)
    while step < steps:
        # DCP saves no random generators, so each batch has a seed.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(16, 8)
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 10 == 0 or step == steps:
            saving.result()
            writer = ckpt.dcp.StorageWriter(saver, step=step)
            saving = dcp.async_save(get_state(), storage_writer=writer, process_group=saving_group)
    saving.result()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    with ckpt.Saver(options.root, keep=ckpt.Keep(last=3)) as saver:
        model = train(saver, options.steps)
    weights = [tensor.full_tensor() for tensor in model.state_dict().values()]
    print("sum of the weights", sum(float(tensor.sum()) for tensor in weights))
    dist.destroy_process_group()

"""Saves or loads a sharded torch.distributed.checkpoint: dcp.py save|load ROOT RENDEZVOUS_FILE."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ckpt

action, root, rendezvous = sys.argv[1:]
store = ckpt.Store(root)
dist.init_process_group(
    "gloo", init_method=f"file://{rendezvous}", rank=store.ranks.rank, world_size=store.ranks.world_size
)
mesh = init_device_mesh("cpu", (store.ranks.world_size,))
weights = torch.arange(6000.0).reshape(60, 100)

if action == "save":
    with store.save(step=7) as directory:
        dcp.save({"w": distribute_tensor(weights, mesh, [Shard(0)])}, checkpoint_id=directory)
else:
    state = {"w": distribute_tensor(torch.zeros_like(weights), mesh, [Shard(1)])}
    with store.restore(merge=True) as found:
        assert found and (found.step, found.world_size) == (7, 2), found
        dcp.load(state, checkpoint_id=found.directory)
    assert torch.equal(state["w"].full_tensor(), weights)
dist.destroy_process_group()
print(action, "ok")

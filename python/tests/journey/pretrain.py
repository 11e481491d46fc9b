"""Pre-trains a small Llama with FSDP2. Each rank is a host: MEETING RANK SIZE ROOT MEMORY TOTAL."""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import ckpt

meeting, root, memory = sys.argv[1], sys.argv[4], sys.argv[5]
rank, size, total = int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[6])
dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=size)

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=512, hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
)
model = transformers.LlamaForCausalLM(config)
mesh = init_device_mesh("cpu", (size,))
for part in (*model.model.layers, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
texts = torch.randint(512, (96, 16))
data = ckpt.Batches(DataLoader(texts, batch_size=4, sampler=DistributedSampler(texts)))
state = {"model": model, "optimizer": optimizer, "decay": decay, "data": data}

with ckpt.Saver(
    root,
    keep=ckpt.Keep(last=3),
    pretrained=[model],
    memory_dir=f"{memory}/{rank}",
    memory_copies=1,
) as saver:
    steps = saver.steps(state, total, every=10, memory_every=1, overlap=True, in_place=True)
    print("from", steps.step, steps.resumed and steps.resumed.source, flush=True)
    for step in steps:
        if os.environ.get("PAUSE_AT") == str(step):
            print("paused", flush=True)
            input()
        tokens = next(data)
        loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad()
        (loss * float("nan" if os.environ.get("POISON_AT") == str(step) else 1)).backward()
        optimizer.step()
        decay.step()
dist.destroy_process_group()

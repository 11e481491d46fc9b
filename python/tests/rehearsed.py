"""A trainer for test_rehearse.py: ROOT MISTAKE."""

import copy
import os
import sys

import torch
from torch import nn

import ckpt

root, mistake = sys.argv[1:]
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 1))
average = copy.deepcopy(model)
if "RANK" in os.environ:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
loader = torch.utils.data.DataLoader(torch.randn(40, 2), batch_size=4, shuffle=True)
batches = ckpt.Batches(loader)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average, "data": batches}
for name in mistake.split():
    state.pop(name, None)
seen, logged = 0, []

with ckpt.Saver(root) as saver:
    for step in saver.steps(state, total=1000, every=500):
        inputs = next(batches)
        seen = seen + 1 if mistake == "counter" else step + 1
        noise = os.urandom(1)[0] + os.getpid() if "noise" in mistake else 0
        loss = (model(inputs) - seen - noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        logged.append(loss.item())
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
        print("step", step)

"""Trains with Accelerate. Kill it, and run it again: it ends with the weights of an unbroken run.

python examples/accelerate/train.py runs/accelerate
torchrun --standalone --nproc-per-node 2 examples/accelerate/train.py runs/accelerate-ddp --cpu
"""

import argparse

import accelerate
import torch
from torch.utils.data import DataLoader, TensorDataset

import ckpt.accelerate

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root")
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()

    accelerator = accelerate.Accelerator(cpu=options.cpu, gradient_accumulation_steps=3)
    accelerate.utils.set_seed(0)
    inputs = torch.randn(512, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=16, shuffle=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    data = ckpt.Batches(loader)
    state = ckpt.accelerate.state(accelerator) | {"data": data}
    with ckpt.Saver(options.root, keep=ckpt.Keep(last=3)) as saver:
        for _ in saver.steps(state, total=options.batches, every=7):
            features, targets = next(data)
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(features), targets))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    accelerator.print("sum of the weights", sum(float(p.detach().sum()) for p in model.parameters()))
    accelerator.end_training()

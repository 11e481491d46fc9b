"""Trains a classifier on Fashion-MNIST, and resumes exactly wherever it is killed.

    python fashion.py --root runs/fashion --data /usr/share/datasets/fashion-mnist

It uses a GPU if there is one. Under torchrun it shards the model and the optimizer with FSDP2:

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 fashion.py --root runs/fsdp

However often it is interrupted, it ends with the same digest. SIGTERM makes all ranks save at the
same step and exit with 75. On another number of ranks it goes on with the rest of the epoch.
"""

import argparse
import gzip
import hashlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ckpt

Batch = tuple[torch.Tensor, torch.Tensor]


def read_split(folder: Path, split: str) -> Batch:
    def read(name: str, header_size: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header_size:]), dtype=torch.uint8)

    return read("images-idx3", 16).view(-1, 784), read("labels-idx1", 8).long()


def digest(model: nn.Module, optimizer: torch.optim.Optimizer) -> str:
    sha = hashlib.sha256()
    for weight in model.parameters():
        for tensor in (weight, *(value for _, value in sorted(optimizer.state[weight].items()))):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            sha.update(whole.detach().cpu().numpy().tobytes())
    return sha.hexdigest()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", default="runs/fashion", help="path or URL")
    parser.add_argument("--cache-dir", help="a local folder that takes each save before the root does")
    parser.add_argument("--memory-dir", help="a folder in a tmpfs, which takes a save of every step")
    parser.add_argument("--memory-copies", type=int, default=0, help="how many other hosts get those too")
    parser.add_argument("--ddp", action="store_true", help="under torchrun, use DDP in place of FSDP2")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--examples", type=int, default=60_000, help="how many to train on")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    model.to(device)
    rank, world_size = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        rank, world_size = dist.get_rank(), dist.get_world_size()
        if args.ddp:
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)))
        torch.manual_seed(1 + rank)  # each rank drops different units

    examples = TensorDataset(*(tensor[: args.examples] for tensor in read_split(args.data, "train")))
    data = ckpt.Batches(DataLoader(examples, 64, sampler=DistributedSampler(examples, world_size, rank)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": data}
    with ckpt.Saver(
        args.root,
        keep=ckpt.Keep(last=3),
        cache_dir=args.cache_dir,
        memory_dir=args.memory_dir,
        memory_copies=args.memory_copies,
    ) as saver:
        memory_every = 1 if args.memory_dir else None
        steps = saver.steps(state, total=args.steps, every=args.save_every, memory_every=memory_every)
        for _ in steps:
            images, labels = (tensor.to(device) for tensor in next(data))
            loss = nn.functional.cross_entropy(model(images / 255), labels)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            scheduler.step()
            steps.metrics["loss"] = loss.detach()

    result = {"step": steps.step, "resumed_from": steps.resumed.step if steps.resumed else 0}
    fingerprint = digest(model, optimizer)
    images, labels = (tensor.to(device) for tensor in read_split(args.data, "t10k"))
    accuracy = float((model.eval()(images / 255).argmax(1) == labels).float().mean())
    if rank == 0:
        print(json.dumps(result | {"accuracy": accuracy, "digest": fingerprint}), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

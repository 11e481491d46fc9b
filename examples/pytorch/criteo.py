"""Trains a click-through model whose embeddings live on parameter servers.

Start the servers of criteo.yaml, and then:

    torchrun --standalone --nproc-per-node=2 --max-restarts=100 criteo.py --data criteo.tsv

The dense layers train under DDP. Their weights, the optimizer and the loader commit in the
same checkpoints as the embeddings. Kill any server or trainer: the trainers fail, torchrun
restarts them, and the run ends with the same bits.
"""

import argparse
import hashlib
import json
import math
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ckpt.ps

COUNTS, SLOTS, BATCH = 13, 26, 16


def parse_row(line: str) -> tuple[float, list[float], list[int]]:
    fields = [field.strip() for field in line.split("\t")]
    if len(fields) != 1 + COUNTS + SLOTS or fields[0] not in ("0", "1"):
        raise ValueError(f"want a label of 0 or 1, {COUNTS} counts and {SLOTS} categories, separated by tabs")
    counts = [math.log1p(max(int(field or 0), 0)) for field in fields[1 : 1 + COUNTS]]
    keys = [slot << 32 | zlib.crc32(field.encode()) for slot, field in enumerate(fields[1 + COUNTS :])]
    return float(fields[0]), counts, keys


def read_criteo(path: Path) -> list[torch.Tensor]:
    """Returns the clicks, the counts and the keys."""
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            if line.strip():
                rows.append(parse_row(line))
        except ValueError as error:
            raise SystemExit(f"{path}, line {number}: {error}") from None
    if len(rows) < 5 * BATCH * dist.get_world_size():
        raise SystemExit(f"{path} has {len(rows)} rows, too few to hold back a fifth for testing")
    return [torch.tensor(column) for column in zip(*rows, strict=True)]


class Model(nn.Module):
    def __init__(self, table: ckpt.ps.Sparse) -> None:
        super().__init__()
        self.embedding = ckpt.ps.Embedding(table, with_weight=True, gradient_scale=BATCH)
        width = SLOTS * self.embedding.embedding_dim + COUNTS
        self.layers = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def forward(self, clicks: torch.Tensor, counts: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """The clicks only go to the servers' statistics, with the gradients."""
        rows = self.embedding(keys, clicks[:, None], torch.arange(SLOTS))
        logits: torch.Tensor = self.layers(torch.cat([rows.flatten(1), counts], 1)).squeeze(1)
        return logits


def auc(clicks: torch.Tensor, scores: torch.Tensor) -> float:
    """The chance that a click scores above a non-click, with ties as half."""
    others, hits = scores[clicks == 0].sort().values, scores[clicks == 1]
    below = torch.searchsorted(others, hits) + torch.searchsorted(others, hits, right=True)
    return float(below.double().mean() / 2 / len(others))


def digest(tensors: list[torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="Criteo rows; the last fifth is for testing")
    parser.add_argument("--servers", default="127.0.0.1:7070,127.0.0.1:7071")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    columns = read_criteo(args.data)
    split = len(columns[0]) * 4 // 5 // world_size * world_size
    mine = TensorDataset(*(column[rank:split:world_size] for column in columns))
    loader = DataLoader(mine, batch_size=BATCH, drop_last=True)
    data = ckpt.Batches(loader)

    with ckpt.ps.Client(args.servers, trainer=rank) as client:
        torch.manual_seed(rank)  # each rank drops different units, and DDP copies rank 0's weights
        table = client.sparse("embeddings")
        model = Model(table)
        parallel = DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)

        state = {"model": model, "optimizer": optimizer, "data": data}
        resumed = client.load(state)
        for step in range(resumed.step + 1, len(loader) + 1):
            clicks, counts, keys = next(data)
            loss = nn.functional.binary_cross_entropy_with_logits(parallel(clicks, counts, keys), clicks)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if step % args.save_every == 0 or step == len(loader):
                client.save(state, step=step, metrics={"loss": loss})
            else:
                client.end_step(state, step=step)

        if rank == 0:
            test = [column[split:] for column in columns]
            with torch.no_grad():
                score = auc(test[0], model.eval()(*test))
            moments = [value for entry in optimizer.state.values() for value in entry.values()]
            bits = digest([*model.parameters(), *moments, table.pull(columns[2])])
            result = {"step": len(loader), "resumed_from": resumed.step, "auc": score, "digest": bits}
            print(json.dumps(result), flush=True)
        client.finish(state, step=len(loader))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

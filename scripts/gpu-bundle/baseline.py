"""Time the cache's work in plain PyTorch, and print keys per second as JSON.

The table, the key distributions and the update are those of BenchmarkDevice.
"""

import argparse
import json
import time
from collections.abc import Callable

import torch

BATCHES = 8
ROUNDS = 3
SHOW, CLICK, WEIGHT, EMBEDDING = range(4)


class Table:
    """Rows in key order, found by binary search and trained with bounded AdaGrad."""

    def __init__(self, rows: int, dim: int) -> None:
        gaps = torch.randint(1, 2**62 // rows, (rows,))
        self.keys = gaps.cumsum(0)
        self.values = torch.zeros(rows, EMBEDDING + dim)
        self.g2sums = torch.zeros(rows, 2)

    def pull(self, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the rows' numbers, which push reuses, and their values."""
        rows = torch.searchsorted(self.keys, keys)
        return rows, self.values.index_select(0, rows)

    def push(self, rows: torch.Tensor, gradients: torch.Tensor) -> None:
        """Merge duplicates, then update each distinct row once."""
        distinct, inverse = torch.unique(rows, return_inverse=True)
        sums = torch.zeros(len(distinct), gradients.shape[1])
        sums.index_add_(0, inverse, gradients)
        values = self.values.index_select(0, distinct)
        g2sums = self.g2sums.index_select(0, distinct)
        values[:, :WEIGHT] += sums[:, :WEIGHT]
        for rule, columns in enumerate((slice(WEIGHT, EMBEDDING), slice(EMBEDDING, None))):
            h = sums[:, columns] / sums[:, SHOW, None]
            rate = 0.05 * (3 / (3 + g2sums[:, rule, None])).sqrt()
            values[:, columns].addcmul_(h, rate, value=-1).clamp_(-10, 10)
            g2sums[:, rule] += h.square().mean(1)
        self.values.index_copy_(0, distinct, values)
        self.g2sums.index_copy_(0, distinct, g2sums)


def zipf_rows(rows: int, count: int) -> torch.Tensor:
    """Draw rows by Zipf's law with exponent 1.1, with the popular ones scattered."""
    uniform = torch.rand(count, dtype=torch.float64)
    ranks: torch.Tensor = (1 + uniform * (rows**-0.1 - 1)).pow(-10).long()
    return ranks * 2654435761 % rows


def keys_per_second(step: Callable[[torch.Tensor], object], batches: list[torch.Tensor]) -> float:
    """Time step over the batches, after one round of warming up."""

    def run(rounds: int) -> float:
        start = time.perf_counter()
        for keys in batches * rounds:
            step(keys)
        if batches[0].is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    run(1)
    return ROUNDS * sum(len(keys) for keys in batches) / run(ROUNDS)


def main() -> None:
    """Run the benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--rows", "--batch", "--dim"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.set_default_device(args.device)
    torch.manual_seed(1)

    table = Table(args.rows, args.dim)
    uniform = [table.keys[torch.randint(args.rows, (args.batch,))] for _ in range(BATCHES)]
    zipf = [table.keys[zipf_rows(args.rows, args.batch)] for _ in range(BATCHES)]
    gradients = torch.full((args.batch, EMBEDDING + args.dim), 0.01)
    gradients[:, SHOW], gradients[:, CLICK] = 1, 0

    def pull_and_push(keys: torch.Tensor) -> None:
        table.push(table.pull(keys)[0], gradients)

    rates = {
        "pull": {"pytorch": keys_per_second(table.pull, uniform)},
        "pull+push": {"pytorch": keys_per_second(pull_and_push, zipf)},
    }
    torch.use_deterministic_algorithms(mode=True)
    rates["pull+push"]["pytorch-deterministic"] = keys_per_second(pull_and_push, zipf)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

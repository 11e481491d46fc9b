"""Times one turn of pulls for each line of input, and prints the seconds."""

import sys
import time

import torch

import ckpt.ps

address, rows, batch, calls = sys.argv[1], *map(int, sys.argv[2:])
with ckpt.ps.Client(address) as client:
    table = client.sparse("embeddings")
    for _ in sys.stdin:
        batches = list(torch.randint(rows, (calls, batch)))
        start = time.perf_counter()
        for keys in batches:
            values = table.pull(keys)
        seconds = time.perf_counter() - start
        assert values.eq(1).all()
        print(seconds, flush=True)

"""Trains the tables of `ckpt serve` from PyTorch, and saves the trainer's state with them.

with ckpt.ps.Client("127.0.0.1:7070", trainer=rank) as client:
    embedding = ckpt.ps.Embedding(client.sparse("embeddings"))  # forward pulls, backward pushes
    state = {"model": model, "optimizer": optimizer}
    for step in range(client.load(state).step, total):
        train(step)
        client.save(state, step=step + 1)
"""

from .._errors import InterruptedJobError, RefusedError
from ._client import Client, Resumed
from ._embedding import Embedding
from ._tables import Dense, Sparse

__all__ = ["Client", "Dense", "Embedding", "InterruptedJobError", "RefusedError", "Resumed", "Sparse"]

"""Lets torch.distributed.checkpoint save to a root, and load from it.

saver = ckpt.Saver("s3://bucket/exp1", keep=ckpt.Keep(last=3))
dcp.save(state, storage_writer=ckpt.dcp.StorageWriter(saver, step=step))
dcp.load(state, storage_reader=ckpt.dcp.StorageReader(saver))

DCP wraps what they raise in its CheckpointException.
"""

from ._reader import StorageReader
from ._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]

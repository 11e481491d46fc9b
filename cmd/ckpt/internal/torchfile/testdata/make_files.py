"""Writes the files of this folder. It needs PyTorch, and Python 3.14 or backports.zstd."""

import argparse
import collections
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import StreamTransformExtension

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class Zstd(StreamTransformExtension):
    """Writes what PyTorch's own ZStandard does, which needs one more package."""

    registry_name = staticmethod(lambda: "stream.zstd")
    from_descriptor = transform_from = None

    def get_descriptor(self):
        return "stream.zstd/1"

    def transform_to(self, output):
        return zstd.ZstdFile(output, "wb")


here = Path(sys.argv[1])
weight = torch.arange(6, dtype=torch.uint8).view(2, 3) + 0xA0
state = {"model": {"w": weight, "turned": weight.T}, "groups": [{"lr": 1.0, "betas": (0.5, 2)}]}
extras = {
    "tied": weight,
    "odd": [np.ones(1, np.uint8), {1}, collections.deque([Path("a")], 2), argparse.Namespace(a=1j), sys.exit],
}
torch.save(state | extras, here / "zip.pt")
torch.save(state | extras, here / "older.pt", _use_new_zipfile_serialization=False)
for name, extensions in (("dcp", None), ("dcp_zstd", [Zstd()])):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(here / name, _extensions=extensions))

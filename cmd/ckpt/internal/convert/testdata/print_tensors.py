"""Print each tensor of a safetensors file as the reference library loads it."""

import sys

import torch
from safetensors import safe_open

with safe_open(sys.argv[1], framework="pt") as file:
    for name in sorted(file.keys()):
        tensor = file.get_tensor(name)
        dtype = file.get_slice(name).get_dtype()
        data = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        line = f"{name} {dtype} {list(tensor.shape)} {data.hex()}\n"
        sys.stdout.buffer.write(line.encode())

#!/usr/bin/env bash
# Times ckpt beside torch.save, safetensors, DCP and Orbax, and rewrites the chart and
# the local-disk tables of docs/reference/performance.md. Needs Linux, micromamba, 16 GiB
# of memory and 25 GiB of disk.
#
#   race.sh [-dir FOLDER] [-rounds N] [-python | -jax]
#
# With -python it runs only the two smaller workloads, and rewrites only the tables of ratios.
# With -jax it runs only 1 GiB, and only Orbax among the peers.
set -euo pipefail
cd "$(dirname "$0")/.."
torch=$(scripts/conda-env.sh torch)
orbax=$(scripts/conda-env.sh jax)
bin=$(mktemp -d)
trap 'rm -rf "$bin"' EXIT
go build -o "$bin/ckpt" ./cmd/ckpt
JAX_PLATFORMS=cpu CKPT_BIN=$bin/ckpt PYTHONPATH=$PWD/python/src go run ./bench -torch "$torch/bin/python" -orbax "$orbax/bin/python" "$@"

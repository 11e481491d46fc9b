#!/usr/bin/env bash
# Times ckpt beside torch.save, safetensors, DCP and Orbax, and rewrites the chart and
# the local-disk tables of docs/reference/performance.md. Needs Linux, micromamba, 16 GiB
# of memory and 25 GiB of disk.
#
#   race.sh [-dir FOLDER] [-rounds N]
set -euo pipefail
cd "$(dirname "$0")/.."
torch=$(scripts/conda-env.sh torch)
orbax=$(scripts/conda-env.sh orbax)
exec go run ./bench -torch "$torch/bin/python" -orbax "$orbax/bin/python" "$@"

#!/usr/bin/env bash
# Prints the folder of a conda-forge environment, installing it first if need be.
#
#   conda-env.sh lint|torch|oldest|jax|cuda|kubernetes
set -euo pipefail

case ${1:-} in
lint) packages=(golangci-lint=2.12.2 ruff=0.16.9 mypy=2.3.0) ;;
torch)
	packages=(python=3.12 pytorch-cpu=2.13 safetensors=0.8.0 numpy ml_dtypes torchdata=0.11
		lightning=2.6.6 pytorch-lightning=2.6.6 transformers=5.17.0 accelerate=1.13.0 peft=0.18.1
		pytest pip setuptools hatchling python-build)
	;;
oldest) # the first builds that python/src/ckpt/_engine/versions.py admits
	packages=(python=3.10 pytorch-cpu=2.6.0 lightning=2.5.0.post0 pytorch-lightning=2.5.0.post0
		transformers=4.57.1 accelerate=1.10.0 peft torchdata safetensors numpy ml_dtypes pytest)
	;;
kubernetes) packages=(kubernetes-server=1.34.3 etcd=3.4.16) ;;
jax) packages=(python=3.11 jax=0.10.2 'jaxlib=*=cpu*' flax=0.12.6 optax=0.2.8 orbax-checkpoint=0.11.39 numpy safetensors pytest) ;;
cuda) packages=(cuda-nvrtc=12.0.76 cuda-nvcc-tools=12.0.76 cuda-cudart-dev_linux-64=12.0 cuda-driver-dev_linux-64=12.0) ;;
*)
	echo "usage: conda-env.sh lint|torch|oldest|jax|cuda|kubernetes" >&2
	exit 2
	;;
esac

prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ckpt/$1
if [[ ! -f $prefix/pins || $(<"$prefix/pins") != "${packages[*]}" ]]; then
	rm -rf "$prefix"
	micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}" >&2
	echo "${packages[*]}" >"$prefix/pins"
fi
echo "$prefix"

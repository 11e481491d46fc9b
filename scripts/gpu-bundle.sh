#!/bin/sh
# Builds an archive that checks and measures the CUDA back end on a Linux GPU
# machine with no Go toolchain. Unpack it there and run ckpt-gpu/run.sh.
#
# SANITIZER_DIR, if set, is a CUDA toolkit's compute-sanitizer folder to include.
# GOARCH picks the machine's processor.
set -eu

if [ $# -ne 1 ]; then
	echo "usage: $0 OUTPUT.tar.gz" >&2
	exit 2
fi
project=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/ckpt-gpu
mkdir "$bundle"

CGO_ENABLED=0 GOOS=linux go -C "$project" test -c -trimpath -ldflags='-s -w' -o "$bundle/cuda.test" ./gpu/cuda
CGO_ENABLED=0 GOOS=linux go -C "$project" build -trimpath -ldflags='-s -w' -o "$bundle/bin/ckpt" ./cmd/ckpt
cp -R "$project/scripts/gpu-bundle/run.sh" "$project"/scripts/gpu-bundle/*.py "$project/python/src/ckpt" "$bundle"
if [ -n "${SANITIZER_DIR:-}" ]; then
	if [ ! -f "$SANITIZER_DIR/compute-sanitizer" ]; then
		echo "$0: SANITIZER_DIR holds no compute-sanitizer: $SANITIZER_DIR" >&2
		exit 1
	fi
	cp -RL -- "$SANITIZER_DIR" "$bundle/sanitizer"
fi

tar -C "$work" -czf - ckpt-gpu >"$1"
du -h -- "$1"

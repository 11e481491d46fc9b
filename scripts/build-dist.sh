#!/usr/bin/env bash
# Builds into dist/, for each platform, an archive of a static ckpt, the MLP example, the
# manual and the examples' source, and a Python wheel that holds the same ckpt.
#
#   build-dist.sh VERSION [OS/ARCH...]    default: Linux and macOS, amd64 and arm64
#
# PYTHON names the interpreter that makes the wheels; the default is python3.
# TAGS adds build tags, such as ckpt_slim.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:-}
[[ $version =~ ^[A-Za-z0-9][A-Za-z0-9.+-]*$ ]] || {
	echo "usage: build-dist.sh VERSION [OS/ARCH...]" >&2
	exit 2
}
platforms=("${@:2}")
((${#platforms[@]})) || platforms=(linux/amd64 linux/arm64 darwin/amd64 darwin/arm64)

# The first tag drops parts of Google's SDK that only its gRPC transport uses. The second
# lets mlp take URLs.
tags=disable_grpc_modules,ckpt_remote,${TAGS:-}

binaries=$(mktemp -d)
trap 'rm -r "$binaries"' EXIT

for platform in "${platforms[@]}"; do
	name=ckpt-$version-${platform/\//-}
	mkdir -p "dist/$name"
	CGO_ENABLED=0 GOOS=${platform%/*} GOARCH=${platform#*/} \
		go build -tags "$tags" -trimpath -ldflags "-s -w -X main.version=$version" -o "dist/$name/" ./cmd/ckpt ./examples/mlp
	cp -R README.md CHANGELOG.md docs examples "dist/$name/"
	tar -czf "dist/$name.tar.gz" -C dist "$name"
	mv "dist/$name" "$binaries/${platform/\//-}"
	echo "dist/$name.tar.gz"
done

# The wheels come last, so that the archives need only Go.
python=${PYTHON:-python3}
if "$python" -c 'import hatchling' 2>/dev/null; then
	build_wheel=("$python" -m pip wheel --no-build-isolation)
else
	build_wheel=("$python" -m pip wheel) # which fetches hatchling
fi
for platform in "${platforms[@]}"; do
	folder=$binaries/${platform/\//-}
	CKPT_WHEEL_BINARY=$folder/ckpt CKPT_WHEEL_PLATFORM=$platform CKPT_WHEEL_VERSION=$version \
		"${build_wheel[@]}" --quiet --no-deps --wheel-dir "$folder" ./python >&2
	wheel=$(basename "$folder"/*.whl)
	mv "$folder/$wheel" dist/
	echo "dist/$wheel"
done

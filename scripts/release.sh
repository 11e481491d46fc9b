#!/usr/bin/env bash
# Builds static archives of ckpt and the MLP example into dist/.
#
#   release.sh VERSION [OS/ARCH...]    default: Linux and macOS, amd64 and arm64
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:-}
[[ $version =~ ^[A-Za-z0-9][A-Za-z0-9.+-]*$ ]] || {
	echo "usage: release.sh VERSION [OS/ARCH...]" >&2
	exit 2
}
platforms=("${@:2}")
((${#platforms[@]})) || platforms=(linux/amd64 linux/arm64 darwin/amd64 darwin/arm64)

for platform in "${platforms[@]}"; do
	name=ckpt-$version-${platform/\//-}
	mkdir -p "dist/$name"
	CGO_ENABLED=0 GOOS=${platform%/*} GOARCH=${platform#*/} \
		go build -trimpath -ldflags "-s -w -X main.version=$version" -o "dist/$name/" ./cmd/ckpt ./examples/mlp
	cp -R README.md docs "dist/$name/"
	tar -czf "dist/$name.tar.gz" -C dist "$name"
	rm -r "dist/$name"
	echo "dist/$name.tar.gz"
done

#!/usr/bin/env bash
# Builds a release into dist/, as build-dist.sh does, if ".ci/run --long" has passed for
# this very commit.
#
#   release.sh VERSION [OS/ARCH...]
set -euo pipefail
cd "$(dirname "$0")/.."

refuse() {
	echo "release.sh: $1. For a build that is no release, use scripts/build-dist.sh" >&2
	exit 1
}

changes=$(git status --porcelain)
[[ -z $changes ]] || refuse "the checkout has changes that are not committed"
git show-ref --quiet --verify "refs/ci/long/$(git rev-parse HEAD)" || refuse '".ci/run --long" has not passed for this commit'
exec scripts/build-dist.sh "$@"

#!/usr/bin/env bash
# Runs each Go fuzz target in turn, and goes on after one has failed.
#
#   fuzz.sh [DURATION [PATTERN]]   ten minutes each by default; PATTERN picks by "folder Target"
set -euo pipefail
cd "$(dirname "$0")/.."
status=0
while read -r folder target; do
	log=$(go test "./$folder" -run '^$' -fuzz "^$target\$" -fuzztime "${1:-10m}" 2>&1) || { status=1 && echo "$log"; }
	echo "$folder $target: $(grep -o 'execs: [0-9]*' <<<"$log" | tail -n 1), $(tail -n 1 <<<"$log" | cut -f 1)"
done < <(git grep '^func Fuzz' -- '*_test.go' | sed -E 's,/[^/]*:func (\w+).*, \1,' | grep -E "${2:-.}")
exit $status

#!/usr/bin/env bash
# Runs the Python package's tests, with a ckpt command built from this checkout.
#
#   pytest.sh                                      all of them
#   pytest.sh python/tests/test_saver.py -k fence  with these arguments for pytest
#
# CKPT_TEST_PYTHON names the interpreter. Without it, conda-env.sh installs one.
set -euo pipefail
top=$(cd "$(dirname "$0")/.." && pwd)
python=${CKPT_TEST_PYTHON:-$("$top/scripts/conda-env.sh" torch)/bin/python}

bin=$(mktemp -d)
trap 'rm -r "$bin"' EXIT
go -C "$top" build -tags=ckpt_slim -o "$bin" ./cmd/ckpt
export CKPT_BIN=$bin/ckpt PATH=$bin:$PATH PYTHONPATH=$top/python/src
pytest=("$python" -m pytest -q -rsfE --tb=short -p no:cacheprovider)

if (($#)); then
	"${pytest[@]}" "$@"
	exit
fi
# The plug-ins' tests need a process of their own; pyproject.toml says why.
"${pytest[@]}" "$top/python/tests/plugins" >"$bin/plugins.log" 2>&1 &
plugins=$!
status=0
"${pytest[@]}" "$top/python/tests" || status=$?
wait $plugins || status=$?
cat "$bin/plugins.log"
exit $status

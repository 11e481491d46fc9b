#!/usr/bin/env bash
# Runs the Python package's tests, with a ckpt command built from this checkout.
#
#   pytest.sh                                      all of them
#   pytest.sh python/tests/test_saver.py -k fence  with these arguments for pytest
#
# CKPT_TEST_PYTHON names the interpreter, and CKPT_TEST_JAX the one for python/tests/with_jax.
# Without them, conda-env.sh installs each.
set -euo pipefail
top=$(cd "$(dirname "$0")/.." && pwd)
python=${CKPT_TEST_PYTHON:-$("$top/scripts/conda-env.sh" torch)/bin/python}

bin=$(mktemp -d)
trap 'rm -r "$bin"' EXIT
go -C "$top" build -tags=ckpt_slim -o "$bin" ./cmd/ckpt
export CKPT_BIN=$bin/ckpt PATH=$bin:$PATH PYTHONPATH=$top/python/src
options=(-m pytest -q -rsfE --tb=short -p no:cacheprovider)
pytest=("$python" "${options[@]}")

# Some of these tests have PyTorch read and write, in a process of its own.
pytest_jax() {
	CKPT_TEST_PYTHON=$python "${CKPT_TEST_JAX:-$("$top/scripts/conda-env.sh" jax)/bin/python}" "${options[@]}" "$@"
}

if [[ $* == *with_jax* ]]; then
	pytest_jax "$@"
	exit
elif (($#)); then
	"${pytest[@]}" "$@"
	exit
fi
# The plug-ins' tests need a process of their own; pyproject.toml says why.
"${pytest[@]}" "$top/python/tests/plugins" >"$bin/plugins.log" 2>&1 &
plugins=$!
status=0
"${pytest[@]}" "$top/python/tests" || status=$?
pytest_jax "$top/python/tests/with_jax" || status=$?
wait $plugins || status=$?
cat "$bin/plugins.log"
exit $status

#!/bin/sh
# Compares the CUDA back end with the host's bit for bit, repeats that under
# compute-sanitizer, and benchmarks it beside PyTorch. It also checks ckpt.Saver on
# CUDA tensors. Every step is tried, and one that fails or cannot run makes the exit
# status 1.
#
# ROWS and BATCH size the benchmarks, whose defaults need 20 GiB of GPU memory
# and 24 GiB of main memory. BASELINE is the command that runs baseline.py.
set -u
CDPATH='' cd -- "$(dirname -- "$0")" || exit 1
PATH=$PWD/sanitizer:$PATH:/usr/local/cuda/bin
failed=

step() {
	name=$1
	shift
	echo "== $name"
	"$@" || failed="$failed, $name"
}

# Some tests make calls that the driver must refuse, so those are not findings.
sanitize() {
	compute-sanitizer --tool "$1" --report-api-errors no --error-exitcode 1 \
		./cuda.test -hardware -test.run '^Test(Device|LockStep(Matches|With))' -test.timeout 90s
}

baseline=${BASELINE:-python3 baseline.py}
nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
step "bit comparison" ./cuda.test -hardware -test.v -test.run '^Test(Device|LargeBatches|LockStep)' -test.timeout 180s
step "Python Saver" env CKPT_BIN="$PWD/bin/ckpt" python3 saver.py
step memcheck sanitize memcheck
step initcheck sanitize initcheck
if ! sh -c "$baseline --help" >/dev/null; then
	failed="$failed, PyTorch baseline"
	baseline=
fi
step benchmarks ./cuda.test -hardware -test.run '^$' -test.bench Device -test.benchtime 0.5s \
	-rows "${ROWS:-50000000}" -batch "${BATCH:-1048576}" -baseline "$baseline"

if [ -n "$failed" ]; then
	echo "FAILED or not run:${failed#,}" >&2
	exit 1
fi
echo "All steps passed."

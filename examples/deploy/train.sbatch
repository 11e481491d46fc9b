#!/bin/bash
# Runs a trainer under torchrun, with one rank on each GPU, for as many allocations as it takes:
#
#   sbatch train.sbatch fashion.py --root s3://my-bucket/runs/exp1 --cache-dir /local/ckpt
#
# Five minutes before the time limit the trainer saves, and the job is requeued. Slurm
# itself requeues it after a node has failed. A trainer that fails is started again
# within the allocation, which keeps its saves to memory, up to $RESTARTS times:
#
#   RESTARTS=5 sbatch train.sbatch fashion.py --root ROOT --memory-dir /dev/shm/ckpt --memory-copies 1
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if (($# == 0)); then
	echo "usage: sbatch train.sbatch SCRIPT [ARGUMENT...]" >&2
	exit 2
fi

# The warning comes to this script, so that it requeues even if the trainer could not save.
# After scancel, it waits for the last checkpoint but does not bring the job back.
warned=false cancelled=false
trap 'warned=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'cancelled=true' TERM

# torchrun reads its options from these variables.
PET_MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export PET_MASTER_ADDR PET_MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export PET_NNODES=$SLURM_JOB_NUM_NODES PET_NPROC_PER_NODE=$SLURM_GPUS_ON_NODE

for ((left = ${RESTARTS:-0}; ; left--)); do
	# --wait ends the step when one node has gone and the others hang on it.
	# shellcheck disable=SC2016 # each task expands its own number
	srun --wait=300 sh -c 'exec ckpt run --grace=280s -- torchrun --node-rank="$SLURM_NODEID" "$@"' sh "$@" &
	step=$!
	while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal interrupts the wait
	wait "$step"
	code=$?
	if ((code == 0 || code == 75 || left <= 0)) || $warned || $cancelled; then
		break
	fi
done

# 75 means that the trainer has saved and stopped, whichever node got the signal.
if ! $cancelled && { ((code == 75)) || { $warned && ((code != 0)); }; }; then
	scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

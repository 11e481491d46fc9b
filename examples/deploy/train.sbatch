#!/bin/bash
# Runs one rank of a trainer in each Slurm task, for as many allocations as it takes:
#
#   sbatch train.sbatch /shared/runs/exp1 python train.py --steps 1000000
#
# Five minutes before the time limit Slurm sends SIGUSR1. A trainer that then saves
# and exits with 75 is requeued. Slurm itself requeues after preemption or a node failure.
#
#SBATCH --job-name=train
#SBATCH --ntasks=2
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if (($# < 2)); then
	echo "usage: sbatch train.sbatch ROOT COMMAND..." >&2
	exit 2
fi
root=$1
shift

# For torch.distributed. Rank 0 runs on the first node.
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# After scancel, wait for the last checkpoint but do not bring the job back.
terminated=false
trap 'terminated=true' TERM

# --wait ends the step when one task has gone and the others hang on it.
# shellcheck disable=SC2016 # each task expands its own rank
srun --wait=120 ckpt run "$root" --keep-last 3 --merge --grace 280s -- \
	sh -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec "$@"' sh "$@"
code=$?

# 138 is a trainer that SIGUSR1 killed, as when it comes before the handler is set.
if ((code == 75 || code == 138)) && ! $terminated; then
	scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

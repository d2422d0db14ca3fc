#!/usr/bin/env bash
# One run on two nodes of eight GPUs: sbatch examples/slurm.sbatch run.toml /shared/runs/mine
# A job that is requeued, or submitted again, goes on from its newest checkpoint. This script has not been run on a cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29400" \
    -m covey train "$1" --out "$2" --resume

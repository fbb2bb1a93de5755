#!/bin/sh
#SBATCH --nodes=2 --ntasks-per-node=1 --exclusive --time=30
# Usage, in this folder and with PyTorch's torchrun on the PATH: sbatch job.sh [STEPS]
# On nodes with GPUs, add --gpus-per-node to the line above, and set WORKERS to the same number.

first_node=${MASTER_ADDR:-$(scontrol show hostnames | head -n 1)}
srun hpctune run -- torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${WORKERS:-2}" \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
  train.py --workers 2 --steps "${1:-5000}"

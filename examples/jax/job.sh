#!/bin/sh
#SBATCH --nodes=1 --ntasks=1 --exclusive --time=30
# Usage, in this folder: sbatch job.sh [STEPS]. Set PYTHON to any CPython with JAX.

srun hpctune run -- "${PYTHON:-python3}" fit.py --steps "${1:-10000}"

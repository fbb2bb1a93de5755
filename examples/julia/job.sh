#!/bin/sh
#SBATCH --nodes=1 --ntasks=1 --exclusive --time=30
# Usage, in this folder: sbatch job.sh [STEPS]

hpctune run --progress 'step (\d+)' -- julia heat.jl "$@"

#!/bin/bash
# Logs power and regions, and changes nothing: sbatch monitor.sbatch ./app ARGUMENTS
# Only a job that holds the whole node may read the processors' energy counters.
#SBATCH --exclusive
#SBATCH --nodes=1
#SBATCH --time=01:00:00

folder=hpctune-$SLURM_JOB_ID
srun hpctune run --policy monitor --out "$folder" -- "$@"
status=$?
hpctune phases "$folder"
exit $status

#!/bin/sh
#SBATCH --nodes=1 --exclusive --time=10
# Usage, in this folder: sbatch job.sh [ROUNDS]
set -e
gfortran -O2 -o plate "$(hpctune --include-dir)/hpctune.f90" plate.f90

# A serial program needs no launcher.
hpctune run -- ./plate "$@"

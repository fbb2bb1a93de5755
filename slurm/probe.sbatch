#!/bin/bash
# Proves that a node's clock limits and meters work for an ordinary user: sbatch --nodelist=NODE probe.sbatch
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --time=00:05:00

hpctune doctor --probe --json >"hpctune-probe-$SLURMD_NODENAME.json"

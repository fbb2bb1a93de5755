"""What Slurm and the MPI launchers tell a process, and how their command lines are read."""

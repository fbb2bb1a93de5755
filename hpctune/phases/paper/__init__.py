"""The method of Granados et al., "Phase Recognition from Power Traces of HPC Workloads" (2016)."""

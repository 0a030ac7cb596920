"""Safe reading of runs, recordings and capsules, which may be damaged or come from someone else."""

"""Starting agents as Slurm batch jobs, from a host on which `sbatch` works."""

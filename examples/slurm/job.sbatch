#!/bin/bash
#SBATCH --job-name=farside
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=10
#SBATCH --output=farside.out

# One client, so no srun here: SlurmCluster calls it, to start a worker for each task.
python examples/slurm/estimate_pi.py

#!/bin/bash
# Runs the benchmark of irregular sizes on one GPU. Options after the script's name are passed on.
#
#   sbatch examples/bench_alignment.sbatch --out "$SCRATCH/results"
#
#SBATCH --job-name=sonic-alignment
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=00:45:00
set -eu

srun "${PYTHON:-python3}" -m sonic bench alignment "$@"

#!/bin/bash
# Runs one torchrun on each node, which starts a rank for each of that node's GPUs.
#
#   sbatch examples/slurm.sbatch examples/sharded_layer.py
#
#SBATCH --job-name=sonic
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=00:10:00
set -eu

FIRST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST

# The quotes leave SLURM_NODEID for each node to fill in. A node that fails ends the others.
srun --kill-on-bad-exit=1 bash -c 'exec torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --node-rank "$SLURM_NODEID" --nproc-per-node "${RANKS:-gpu}" \
    --master-addr "$FIRST" --master-port "${PORT:-29500}" "$@"' torchrun "$@"

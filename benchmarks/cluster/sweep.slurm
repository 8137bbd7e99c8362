#!/bin/bash
# From the repository's root: sbatch benchmarks/cluster/sweep.slurm --model /models/Qwen3-VL-235B-A22B-Instruct
#SBATCH --job-name=memfix-sweep --nodes=8 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --mem=0 --requeue

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 NNODES=$SLURM_NNODES NPROC_PER_NODE=8
srun bash -c 'NODE_RANK=$SLURM_NODEID python -m benchmarks.cluster --output sweep "$@"' sweep "$@"

#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=04:00:00
#SBATCH --no-kill
#SBATCH --signal=USR1@120
# Usage: sbatch train.sbatch train.py [arguments]. Ask for your GPUs too, as with --gpus-per-node.

export INPROCESS_PREEMPTION_SIGNAL=SIGUSR1
export INPROCESS_GROW=1
export INPROCESS_RENDEZVOUS_FILE="$PWD/inprocess-$SLURM_JOB_ID.json"

srun --no-kill --kill-on-bad-exit=0 --wait=0 inprocess run --respawn "$@"

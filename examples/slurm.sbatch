#!/bin/bash
# Submit with: sbatch examples/slurm.sbatch examples/train.py /shared/checkpoints
#
# One task on each node takes all of that node's GPUs, so add your site's --gpus-per-node and --cpus-per-task.
#SBATCH --job-name=shoal
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#
# Two minutes before the time is up, the tasks get SIGUSR1. They save a checkpoint and exit with 143.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Only tasks that have the key can join. With one hash seed, they all go through a set in the same order.
SHOAL_KEY=$(python -c 'import secrets; print(secrets.token_hex(32))')
export SHOAL_KEY PYTHONHASHSEED=0

# Without srun there would be one process, which would train alone.
srun python "$@"
status=$?

if [ "$status" = 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

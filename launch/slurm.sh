#!/usr/bin/env bash
# Runs a jaxrobust command as a Slurm job. The tasks of a node divide its GPUs among them:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 launch/slurm.sh train --config=... --workdir=...
#
# A pre-empted job goes back into the queue, and continues from what it has stored.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# In some Slurm releases, 22.05 among them, srun does not inherit sbatch's --cpus-per-task.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi
exec srun --kill-on-bad-exit=1 "${JAXROBUST:-jaxrobust}" "$@" --distributed

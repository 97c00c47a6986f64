#!/usr/bin/env bash
# One task per rank. Five minutes before its time is up, the job saves and requeues itself.
#SBATCH --job-name=shardtrain
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Some versions of srun do not inherit this from sbatch.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

srun --kill-on-bad-exit=1 "${PYTHON:-python3}" -m shardtrain "$@"

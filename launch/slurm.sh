#!/usr/bin/env bash
# Check a job, then submit it to Slurm. Its nodes, tasks, cores and GPUs follow from its config.
#
#   launch/slurm.sh [--skip-check] [sbatch options --] [key=value ...]
#   launch/slurm.sh --partition=gpu --time=4:00:00 -- recipe=llama_70b data.path=/data/tokens
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_trainer "$@"
resources=(--nodes="$num_nodes" --ntasks-per-node="$devices")
if [[ $accelerator != cpu && ! ${options[*]-} =~ --gres|--gpus ]]; then
    if [[ $accelerator != auto || $(sinfo --noheader --format=%G) == *gpu* ]]; then
        resources+=(--gpus-per-node="$devices")
    fi
fi
if [[ ! " ${options[*]-}" =~ \ (-c|--cpus-per-) ]]; then
    cores=$("$PYTHON" -m shardtrain.cli.cores "$@")
    resources+=(--cpus-per-task="$cores")
fi
check_job "$@"

exec sbatch "${resources[@]}" ${options[@]+"${options[@]}"} "$LAUNCH_DIR/job.sbatch" "$@"

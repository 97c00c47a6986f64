#!/usr/bin/env bash
# Check a job, then run it under torchrun.
#
#   launch/torchrun.sh [--skip-check] [torchrun options --] [key=value ...]
#
# One node:
#   launch/torchrun.sh recipe=llama_8b
# Several nodes, the same command on each:
#   launch/torchrun.sh --rdzv-backend=c10d --rdzv-endpoint=node0:29400 --rdzv-id=run1 \
#       --max-restarts=3 -- recipe=llama_8b trainer.num_nodes=4 run_dir=/shared/run1
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

read_trainer --resolve "$@"
if [[ $num_nodes == 1 ]]; then
    options=(--standalone ${options[@]+"${options[@]}"})
elif [[ ! ${options[*]-} =~ --(rdzv.endpoint|master.addr) ]]; then
    echo "error: $num_nodes nodes need a place to meet. Give --rdzv-endpoint; see --help." >&2
    exit 2
fi
check_job "$@"

exec "$PYTHON" -m torch.distributed.run --nnodes="$num_nodes" --nproc-per-node="$devices" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 \
    "${options[@]}" -m shardtrain "$@"

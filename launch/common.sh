# Sourced by torchrun.sh and slurm.sh, which both take:
#   [--skip-check] [options of the launcher --] [key=value ...]

LAUNCH_DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python3
    if [[ -z ${VIRTUAL_ENV:-} && -x $LAUNCH_DIR/../.venv/bin/python ]]; then
        PYTHON=$(dirname "$LAUNCH_DIR")/.venv/bin/python
    fi
fi
export PYTHON

check=true
options=()
job=()
for argument in "$@"; do
    case $argument in
        --skip-check) check=false ;;
        --) options=(${job[@]+"${job[@]}"}); job=() ;;
        -h | --help) sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; exit 0 ;;
        *) job+=("$argument") ;;
    esac
done
# From here on, "$@" is the job's own arguments.
set -- ${job[@]+"${job[@]}"}

# Sets `accelerator`, `devices` and `num_nodes` from the job's config.
read_trainer() {
    local trainer
    trainer=$("$PYTHON" -m shardtrain --cfg job --package trainer "$@")
    accelerator=$(sed -n 's/^accelerator: //p' <<<"$trainer")
    devices=$(sed -n 's/^devices: //p' <<<"$trainer")
    num_nodes=$(sed -n 's/^num_nodes: //p' <<<"$trainer")
    if [[ ! $devices =~ ^[0-9]+$ ]]; then
        echo "error: trainer.devices: give the number of ranks per node, as in trainer.devices=8." >&2
        exit 2
    fi
    [[ $num_nodes =~ ^[0-9]+$ ]] || num_nodes=1
}

check_job() {
    $check || return 0
    "$PYTHON" -m shardtrain "$@" dry_run=true || {
        local status=$?
        echo "The job did not pass its dry run and was not started. --skip-check starts it anyway." >&2
        exit $status
    }
}

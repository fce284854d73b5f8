#!/bin/bash
# With `ftgpt` on the PATH, from a folder that all nodes share:
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 examples/train.sbatch experiment=gpt2
#SBATCH --job-name=ftgpt
#SBATCH --ntasks-per-node=1
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm sends the time limit's warning only to the launchers, but preemption's SIGTERM to this shell
# as well. The shell must outlive it, or the job would end in the middle of the save.
trap : TERM

# Some versions of srun do not inherit the job's CPUs.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

# With train.device=cuda the job fails, and does not train on the CPU, if torch cannot use the GPUs.
# Your own overrides come last, so they win.
overrides=(train.device=cuda "launch.nnodes=$SLURM_JOB_NUM_NODES" "$@")

# The job gives up after this many launches in a row that have saved no new step.
max_idle_launches=3

# This folder holds each node's exit status, and the last saved step of each launch.
state=$PWD/.ftgpt-job-$SLURM_JOB_ID
mkdir -p "$state" || exit 2
rm -f "$state"/status-*

# Runs on each node. srun returns only the highest status, which would hide a 2 behind a 75. So each
# node writes its own down. Slurm may signal only this shell, so it passes the signals on.
run_launcher() {
    local state=$1 launcher status
    shift
    ftgpt train "$@" &
    launcher=$!
    trap 'kill -TERM $launcher 2>/dev/null' TERM USR1
    while kill -0 $launcher 2>/dev/null; do
        wait $launcher # a signal ends this wait early
    done
    wait $launcher
    status=$?
    if ((status == 126 || status == 127)); then
        status=2 # the shell could not run ftgpt, and would not be able to next time
    fi
    echo $status >"$state/status-$SLURM_PROCID"
    return $status
}

# The status of the whole job. A 0 from any node means that the run has finished, and 2 and 1 are
# final. Any other launcher was stopped, killed or lost, so the same command can go on.
job_status() {
    for final in 0 2 1; do
        if grep -qsx $final "$state"/status-*; then
            return $final
        fi
    done
    return 75
}

# Notes the step of the newest checkpoint in storage, and fails if it has stopped changing.
makes_progress() {
    local run step
    run=$(ftgpt train --cfg job --resolve --package run.dir "${overrides[@]}")
    step=$(grep -as '"event": "checkpoint".*"tier": "disk"' "${run/#\~/$HOME}/events.jsonl" |
        tail -n 1 | grep -o '"step": [0-9]*')
    [[ -e $state/saved ]] || echo none >"$state/saved"
    echo "${step:-none}" >>"$state/saved"
    # The first line of a series of equal ones is the launch that made the progress.
    (($(uniq -c "$state/saved" | awk 'END { print $1 - 1 }') < max_idle_launches))
}

# srun does not inherit `sbatch --no-kill`. Passing it here does no harm if sbatch did not get it.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c "$(declare -f run_launcher); run_launcher \"\$@\"" ftgpt "$state" "${overrides[@]}"
job_status
status=$?

# 75 means "run me again". A job that was cancelled, or that Slurm is requeueing by itself, has
# saved too, but is no longer RUNNING.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    if makes_progress; then
        scontrol requeue "$SLURM_JOB_ID"
        exit 75
    fi
    echo "error: $max_idle_launches launches in a row have saved no new step; not requeueing" >&2
    status=1
fi
rm -r "$state"
exit "$status"

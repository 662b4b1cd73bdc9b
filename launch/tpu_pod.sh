#!/usr/bin/env bash
# Runs a jaxrobust command on every host of a Cloud TPU pod:
#
#   launch/tpu_pod.sh NAME ZONE train --config=... --workdir=/mnt/shared/run
#
# Each host needs jaxrobust, the data, and the same file system under the work directory.
#
# gcloud repeats its command after an SSH failure. So each host starts the job at most once,
# detached from the SSH session, and every attempt follows that job's log and returns its status.
set -euo pipefail

if [ $# -lt 3 ]; then
    echo "usage: $0 NAME ZONE COMMAND [OPTION ...]" >&2
    exit 1
fi
name=$1 zone=$2
shift 2

# Runs on each host, in a session of its own.
run_job() {
    local state_directory=$1
    shift
    (set -o noclobber && echo $$ >"$state_directory/pid") 2>/dev/null || return 0
    "$@"
    echo $? >"$state_directory/status"
}

# Runs on each host, once for each SSH attempt.
start_and_follow_job() {
    local state_directory=$HOME/$1/$HOSTNAME
    shift
    mkdir -p "$state_directory" && touch "$state_directory/log" || return
    setsid bash -c "$(declare -f run_job)"'; run_job "$@"' jaxrobust "$state_directory" "$@" \
        </dev/null >>"$state_directory/log" 2>&1 &
    local starter=$!
    while [ ! -s "$state_directory/status" ] &&
        { kill -0 "$starter" || kill -0 "$(cat "$state_directory/pid")"; } 2>/dev/null; do
        sleep 0.2
    done &
    tail --pid=$! --sleep-interval=0.2 --lines=+1 --follow "$state_directory/log"
    return "$(cat "$state_directory/status" 2>/dev/null || echo 1)"
}

launch_directory=.local/state/jaxrobust/$(date -u +%Y%m%dT%H%M%S)-$$-$RANDOM
ssh_command=(gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all)
cat >&2 <<EOF
The job continues if this command ends. Its logs are in ~/$launch_directory on each host. To stop it:
  ${ssh_command[*]} --command='kill -- -\$(cat ~/$launch_directory/\$HOSTNAME/pid)'
EOF

# The hosts' shells parse this again, so each argument is quoted for them.
arguments=$(printf '%q ' "$launch_directory" "${JAXROBUST:-jaxrobust}" "$@" --distributed)
exec "${ssh_command[@]}" --command="$(declare -f run_job start_and_follow_job)
start_and_follow_job $arguments"

#!/usr/bin/env bash
# Runs a command beside a temporary one-node Slurm cluster with four placeholder GPUs:
#
#   sudo tests/integration/slurm/with_cluster.sh "$(command -v python)" -m pytest -n0 tests/integration/slurm
#
# It needs root, and Debian's slurm-wlm, munge and iproute2. The cluster has its own network
# namespace, with only a loopback interface, and its own PID namespace, so no daemon outlives it.
set -euo pipefail

if [ -z "${JAXROBUST_TEST_CLUSTER:-}" ]; then
    JAXROBUST_TEST_CLUSTER=$(mktemp -d)
    export JAXROBUST_TEST_CLUSTER
    trap 'rm -r "$JAXROBUST_TEST_CLUSTER"' EXIT
    unshare --net --pid --mount-proc --kill-child "$0" "$@"
    exit
fi

directory=$JAXROBUST_TEST_CLUSTER
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo requires an IPv4 address besides 127.0.0.1.

chmod 755 "$directory"
mungekey --keyfile="$directory/munge.key"
munged --foreground --force --key-file="$directory/munge.key" --socket="$directory/munge.socket" \
    --pid-file="$directory/munged.pid" --seed-file="$directory/munged.seed" &>"$directory/munged.log" &

for index in 0 1 2 3; do
    mknod "$directory/gpu$index" c 1 3
done
echo "Name=gpu File=$directory/gpu[0-3] Flags=nvidia_gpu_env" >"$directory/gres.conf"
export SLURM_CONF=$directory/slurm.conf
cat >"$SLURM_CONF" <<EOF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$directory/munge.socket,cred_expire=10
StateSaveLocation=$directory/state
SlurmdSpoolDir=$directory/spool
SlurmctldPidFile=$directory/slurmctld.pid
SlurmdPidFile=$directory/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=4 Gres=gpu:4
PartitionName=test Nodes=localhost Default=YES
EOF
until [ -S "$directory/munge.socket" ]; do sleep 0.1; done
slurmctld -D &>"$directory/slurmctld.log" &
slurmd -D -N localhost &>"$directory/slurmd.log" &

if ! timeout 60 bash -c 'until [ "$(sinfo --noheader --format=%T)" = idle ]; do sleep 0.5; done'; then
    tail "$directory"/*.log >&2
    exit 1
fi
"$@"

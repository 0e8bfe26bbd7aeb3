#!/usr/bin/env bash
# A real single-node Slurm with two stand-in GPUs, to test the Slurm engine against. Needs root, and:
#   apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
# It lives in network and host-name namespaces of its own, so it meets no other Slurm and opens no port.
#   slurm.sh start | stop | run COMMAND...
set -euo pipefail

state=${OPBENCH_SLURM_DIR:-/run/opbench-slurm}
export SLURM_CONF=$state/slurm.conf
PATH=$PATH:/usr/sbin:/sbin

fail() { echo "slurm.sh: $*" >&2; exit 2; }
pid_of() { cat "$state/$1.pid" 2>/dev/null || true; }
# A stale id may by now be a stranger's, so the process's name must match too.
is_running() { [ "$(cat "/proc/$(pid_of "$1")/comm" 2>/dev/null)" = "$1" ]; }
inside() { nsenter --target "$(pid_of slurmctld)" --net --uts "$@"; }
node_is_idle() { is_running slurmctld && [ "$(inside sinfo --noheader --partition=test --format=%T 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(inside squeue --noheader 2>/dev/null)" ]; }
has_ended() { ! is_running "$1"; }

wait_until() {
  for _ in $(seq 200); do
    if "$@"; then return 0; fi
    sleep 0.2
  done
  return 1
}

configure() {
  rm -rf "$state/spool" "$state/saved" "$state"/gpu[01]
  mkdir -p "$state/spool" "$state/saved"
  (umask 077 && head -c 128 /dev/urandom >"$state/munge.key")
  mknod "$state/gpu0" c 1 3
  mknod "$state/gpu1" c 1 5
  echo "Name=gpu File=$state/gpu[0-1]" >"$state/gres.conf"
  # A requeued job waits for cred_expire. The tests need arrays to be split, and ended jobs forgotten.
  cat >"$SLURM_CONF" <<CONF
ClusterName=opbench
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$state/munge.socket,cred_expire=20
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MaxArraySize=2
MinJobAge=30
MpiDefault=none
KillWait=5
GresTypes=gpu
NodeName=localhost CPUs=8 RealMemory=65536 Gres=gpu:2
PartitionName=test Nodes=localhost Default=YES GraceTime=120
PartitionName=urgent Nodes=localhost PriorityTier=2
PartitionName=short Nodes=localhost MaxTime=1
CONF
}

daemons() {
  hostname localhost
  ip link set lo up
  # Without an address on some interface other than lo, Slurm's name look-ups fail.
  ip link add slurm0 type veth peer name slurm1
  ip address add 127.1.0.2/24 dev slurm0
  ip link set slurm0 up
  munged --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munged.pid" --log-file="$state/munged.log" --seed-file="$state/munge.seed"
  slurmctld
  slurmd
}

start() {
  for program in slurmctld slurmd sbatch munged ip; do
    command -v "$program" >/dev/null || fail "$program is missing; the packages to install are at the top of $0"
  done
  if is_running slurmctld; then fail "it is already running; stop it first"; fi
  configure
  unshare --net --uts "$0" daemons </dev/null
  wait_until node_is_idle || { stop; fail "the node did not come up; the logs are in $state"; }
  echo "Slurm is up. Use it with: $0 run COMMAND..."
}

stop() {
  if is_running slurmctld; then
    inside scancel --user=root || true
    wait_until queue_is_empty || true
  fi
  for daemon in slurmd slurmctld munged; do
    if is_running "$daemon"; then
      kill "$(pid_of "$daemon")"
      wait_until has_ended "$daemon" || fail "$daemon did not stop"
    fi
  done
}

[ "$(id -u)" = 0 ] || fail "this needs root"
case ${1:-} in
  start | stop | daemons) "$1" ;;
  run)
    is_running slurmctld || fail "Slurm is not running; start it with: make slurm-start"
    OPBENCH_TEST_SLURM=1 inside "${@:2}"
    ;;
  *) fail "usage: $0 start | stop | run COMMAND..." ;;
esac

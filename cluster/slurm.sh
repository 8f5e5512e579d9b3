#!/usr/bin/env bash
# Runs a program on a Ray cluster that lasts as long as one Slurm job:
#   sbatch --nodes=4 cluster/slurm.sh python program.py
# Submit it from an environment that has sharded, on a file system that every node sees.
#SBATCH --job-name=sharded
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --no-kill
set -euo pipefail

if (($# == 0)); then
  echo "usage: sbatch cluster/slurm.sh COMMAND [ARG...]" >&2
  exit 2
fi

# The token reaches the nodes in the environment: never on a command line or in a file.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

head=$SLURMD_NODENAME # this script runs on the head
head_ip=$(getent ahostsv4 "$head" | awk '$1 !~ /^127\./ && !found++ {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))
address=${head_ip:?$head has no address that other nodes can reach}:$port

start_node() {
  local node=$1
  shift
  srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$SLURM_CPUS_ON_NODE" --export=ALL \
    ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" --object-store-memory=536870912 \
    --temp-dir="/tmp/ray-$SLURM_JOB_ID" "$@" &
}

start_node "$head" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
  if [[ $node != "$head" ]]; then
    start_node "$node" --address="$address" # it retries until the head is up
  fi
done

export RAY_ADDRESS=$address
timeout 300 python - "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time
import ray

ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)
PYTHON

"$@" # Slurm ends the nodes when this script ends

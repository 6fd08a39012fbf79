#!/usr/bin/env bash
# A sweep on several SLURM nodes, from an environment in which Squall is installed:
#   sbatch sweep.sbatch CONFIG --out OUT
# OUT is a URI, or a directory that all nodes mount. After a requeue, the sweep resumes.
#SBATCH --job-name=squall
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# The home directory is usually on a network file system; the cache belongs on each node's disk.
export SQUALL_CACHE_DIR=${SQUALL_CACHE_DIR:-/tmp/squall-$USER}

# The batch script runs on the first node of the allocation.
port=$((20000 + SLURM_JOB_ID % 10000))
address=$SLURMD_NODENAME:$port
options=(--block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")

srun --overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
  ray start --head --port="$port" --include-dashboard=false "${options[@]}" &
timeout 300 bash -c 'until ray health-check --address "$0" 2>/dev/null; do sleep 2; done' "$address"

if ((worker_count = SLURM_JOB_NUM_NODES - 1)); then
  srun --overlap --nodes="$worker_count" --ntasks="$worker_count" --exclude="$SLURMD_NODENAME" \
    ray start --address="$address" "${options[@]}" &
fi

# When the sweep exits, SLURM ends the allocation and Ray with it.
exec squall sweep "$@" --address "$address"

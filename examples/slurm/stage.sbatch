#!/bin/bash
# Any stage, on one node or many. Submit it from the checkout, with the Python environment active:
#
#     sbatch --partition gpu --nodes 4 examples/slurm/stage.sbatch qad.py --quant_cfg INT4_W --dataset my_text.jsonl
#
# Ten minutes before the time limit the stage saves and the job requeues itself; then the same command resumes.
#SBATCH --job-name=nanoqat
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')

# torchrun hides its workers' exit status, so a stage that a signal stopped says so by creating this file.
export NANOQAT_REQUEUE_FILE="$PWD/.requeue-$SLURM_JOB_ID"
rm -f "$NANOQAT_REQUEUE_FILE"
trap 'touch "$NANOQAT_REQUEUE_FILE"; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# SIGTERM here means that Slurm itself is cancelling or requeueing the job. Stay until the stage has saved.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# By default torchrun dies of SIGUSR1, and gives its workers only 30 seconds to save.
srun --kill-on-bad-exit --cpu-bind=none bash -c 'exec torchrun --node_rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${RANKS_PER_NODE:-auto}" \
    --master_addr "$address" --master_port $((20000 + SLURM_JOB_ID % 10000)) \
    --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 3600 "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done  # a trap cuts `wait` short
wait "$step"
status=$?

if [ -e "$NANOQAT_REQUEUE_FILE" ]; then
    rm -f "$NANOQAT_REQUEUE_FILE"
    if [ "$status" != 0 ] && ! "$ended_by_slurm"; then scontrol requeue "$SLURM_JOB_ID"; fi
fi
exit "$status"

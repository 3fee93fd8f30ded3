#!/bin/bash
# Prune, then quantize and distil, then export: three jobs, each of which starts only if the one before succeeded.
#
#     PARTITION=gpu MODEL=meta-llama/Llama-3.1-8B-Instruct examples/slurm/pipeline.sh --dataset my_text.jsonl
#
# Its arguments go to the first two stages. It prints the three job ids.
set -euo pipefail

PARTITION=${PARTITION:-gpu}
MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
NODES=${NODES:-2}
OUT=${OUT:-out/pipeline}

root=$(cd "$(dirname "$0")/../.." && pwd)
job=
submit() {
    local name=$1 nodes=$2 script=$3
    shift 3
    job=$(sbatch --parsable --job-name "$name" --partition "$PARTITION" --nodes "$nodes" \
        ${job:+--dependency "afterok:$job" --kill-on-invalid-dep yes} \
        "$root/examples/slurm/stage.sbatch" "$root/$script" --output_dir "$OUT/$name" "$@")
    job=${job%%;*}  # without the cluster's name
    echo "$name $job"
}

submit prune "$NODES" calibrate.py --model_name_or_path "$MODEL" --sparsity 2:4 "$@"
submit distill "$NODES" qad.py --model_name_or_path "$OUT/prune" --quant_cfg INT4_W --learning_rate 1e-4 "$@"
RANKS_PER_NODE=1 submit export 1 export.py --model_name_or_path "$OUT/distill"

#!/bin/bash
# Run a stage on the yardstick of docs/results.md. DATA is a folder with the two WikiText-2 files.
#
#     DATA=wikitext benchmarks/yardstick.sh qad int4 --quant_cfg INT4_W --group_size 64 --max_steps 64
#
# The first two words are the script and a name under out/yardstick. A finished run is not repeated.
set -euo pipefail
script=$1 name=$2
shift 2
exec python "$(dirname "$0")/../$script.py" --output_dir "out/yardstick/$name" \
    --model_name_or_path "${MODEL:-HuggingFaceTB/SmolLM2-135M}" \
    --dataset "$DATA/wikitext2-valid.txt" --eval_dataset "$DATA/wikitext2-test.txt" \
    --model_max_length 512 --calib_size 32 --eval_size 32 --per_device_train_batch_size 2 "$@"

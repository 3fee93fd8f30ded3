# Not run: no GPU was at hand. It is sized for one node of 8 x 80 GB; check yours with --dry_run.
#
#     torchrun --nproc_per_node 8 qad.py --config examples/llama-3.1-8b.yaml
model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
output_dir: out/llama-3.1-8b-int4
quant_cfg: INT4_W
dataset: Daring-Anteater
model_max_length: 4096
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 1000
learning_rate: 1e-5
warmup_steps: 0.03
eval_steps: 100
save_steps: 100
load_best_model_at_end: true

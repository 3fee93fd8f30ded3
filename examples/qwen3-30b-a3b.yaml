# Not run: no GPU was at hand. It is sized for two nodes of 8 x 80 GB; check yours with --dry_run --shard_size 16.
#
#     sbatch --partition gpu --nodes 2 examples/slurm/stage.sbatch qad.py --config examples/qwen3-30b-a3b.yaml
model_name_or_path: Qwen/Qwen3-30B-A3B
output_dir: out/qwen3-30b-a3b-int4
quant_cfg: INT4_W
dataset: Daring-Anteater
calib_size: 1024  # each expert sees only a sixteenth of the tokens
model_max_length: 4096
per_device_train_batch_size: 2
max_steps: 1000
learning_rate: 1e-5
warmup_steps: 0.03
eval_steps: 200
save_steps: 200

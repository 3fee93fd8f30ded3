# Fine-tune a model that is already sparse, and keep its zeros.
#   python sparse_finetune.py --model_name_or_path <a pruned model> --recipe examples/recipes/keep_zeros.yaml
finetune_stage:
  pruning_modifiers:
    ConstantPruningModifier:
      targets: 're:.*_proj\.weight'
      start: 0

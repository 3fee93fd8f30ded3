# Prune a little at a time through the first half of training, while each block imitates the dense model's.
#   python sparse_finetune.py --recipe examples/recipes/gradual.yaml --teacher_model self --recipe_args sparsity=0.6
sparsity: 0.5
epochs: 1  # keep it equal to --num_train_epochs

gradual_stage:
  pruning_modifiers:
    MagnitudePruningModifier:
      targets: 're:.*_proj\.weight'
      init_sparsity: eval(sparsity / 5)
      final_sparsity: eval(sparsity)
      start: 0
      end: eval(epochs / 2)
      update: eval(epochs / 20)
  distillation_modifiers:
    OutputDistillationModifier:
      targets: 're:model\.layers\.\d+$'
      comparison: square_head
      start: 0

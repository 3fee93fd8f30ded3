# Prune to 2:4, train back towards the dense model, then quantize what is left to INT4.
#   python sparse_finetune.py --recipe examples/recipes/prune_distill_quantize.yaml --teacher_model self
prune_stage:
  pruning_modifiers:
    SparseGPTModifier:
      sparsity: 0.5
      mask_structure: "2:4"
      ignore: [lm_head]

finetune_stage:
  pruning_modifiers:
    ConstantPruningModifier:
      targets: 're:.*_proj\.weight'
      start: 0
  distillation_modifiers:
    OutputDistillationModifier:
      targets: lm_head
      comparison: kl_divergence
      orig_scale: 0
      start: 0

quantize_stage:
  quantization_modifiers:
    GPTQModifier:
      scheme: W4A16
      ignore: [lm_head]

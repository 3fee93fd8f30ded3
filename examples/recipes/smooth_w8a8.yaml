# INT8 weights and inputs in one pass, with no training: move the inputs' outliers into the weights, then run GPTQ.
#   python sparse_finetune.py --recipe examples/recipes/smooth_w8a8.yaml --recipe_args strength=0.7
strength: 0.8

quantize_stage:
  quantization_modifiers:
    SmoothQuantModifier:
      smoothing_strength: eval(strength)
    GPTQModifier:
      scheme: W8A8
      ignore: [lm_head]

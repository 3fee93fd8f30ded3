"""From a model and a few settings to the plan: which layers are quantized, pruned or adapted, and what that costs."""

"""Turns --quant_cfg, presets, rule files and recipes into a format for each layer.

rules.py reads a name or a file into ordered rules, and assignment.py applies those to a model's layers. recipes.py and
modifiers.py read llm-compressor's recipes, whose quantization also becomes rules.

Rules name quantizers as ModelOpt does. So a quantizer's *kind* is "weight", "input" (the activations that go into a
layer) or "kv" (the keys and values of attention).
"""

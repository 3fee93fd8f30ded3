"""From --quant_cfg, presets, rule files and recipes to each layer's formats."""

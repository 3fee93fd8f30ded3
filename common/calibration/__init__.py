"""Calibration and one-shot pruning: choose a model's scales, codes and masks from a little text, block by block."""

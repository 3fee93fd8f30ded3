"""Formats, rounding, packing, masks and solvers: tensors in, tensors out."""

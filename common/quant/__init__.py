"""Number formats, fake quantizers, masks and solvers. Everything here is a plain function from tensors to tensors."""

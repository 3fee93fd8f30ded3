"""From model folders, the hub, adapters and checkpoints to tensors by name, and back."""

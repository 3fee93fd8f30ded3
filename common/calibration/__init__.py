"""The block-by-block sweep, and what it does to a block."""

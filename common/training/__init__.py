"""The loop, and what it does within and between steps."""

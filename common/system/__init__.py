"""Errors, ranks, signals, the device, the compiler and safe files. It imports nothing else of ours."""

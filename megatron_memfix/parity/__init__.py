"""Trains through the real `megatron` command, stock and patched, and compares the two: for the demo, doctor and tests."""

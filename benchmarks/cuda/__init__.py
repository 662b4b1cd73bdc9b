"""Compiles the main programs for an H100 on a machine with no GPU, and models their time."""

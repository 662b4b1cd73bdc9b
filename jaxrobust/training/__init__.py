"""Trains classifiers and BPDA surrogates. A `Trainer` defines a step, and `loop` runs it."""

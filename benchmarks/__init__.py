"""Each feature's speed beside its baseline and its floor. Run `python -m benchmarks`."""

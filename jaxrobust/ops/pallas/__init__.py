"""GPU kernels for the data-dependent loops that XLA would run from the host.

Each has a plain JAX reference implementation beside its caller. `threads` defines the programming
model, `launch` runs a kernel, and `verification` decides whether it may replace its reference.
"""

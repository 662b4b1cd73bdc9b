"""Constants on which the device and host implementations of a transform must agree."""

WAVELETS = ("db1", "db2", "sym9")  # Indexed by the `wavelet` parameter of `shrink_wavelets`.

# Detail or noise up to this magnitude, in pixel units, is float32 rounding error and counts as 0.
NOISE_FLOOR = 5e-7

# A plane whose max − min is at most this is constant: more contrast would only magnify rounding.
MAX_CONSTANT_RANGE = 1e-4

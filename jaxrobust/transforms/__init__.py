"""Image transforms: pure functions of one image and explicit parameters.

`image` is HWC with 1 or 3 channels, as uint8 or floats in [0, 1]. The result is a float32 image of
the same shape. It may leave [0, 1]; a `Barrage` clips after each transform. A parameter with one
value for each channel may also be a scalar. Every parameter can be traced, except the keyword-only
ones.
"""

from jaxrobust.ops.gradients import straight_through
from jaxrobust.transforms.adaptive_histogram import clahe
from jaxrobust.transforms.blur import gaussian_blur, spectral_blur
from jaxrobust.transforms.color import (
    grey_mix,
    one_channel_grey,
    partial_grey,
    reduce_precision,
    relight,
    two_thirds_grey,
)
from jaxrobust.transforms.color_spaces import shift_hsv, shift_lab, shift_xyz, shift_yuv
from jaxrobust.transforms.contrast import equalise_histogram, stretch_contrast
from jaxrobust.transforms.geometric import disc_mask, rotate, scale, swirl, translate, zoom
from jaxrobust.transforms.jpeg_codec import jpeg
from jaxrobust.transforms.nl_means import nonlocal_means
from jaxrobust.transforms.noise import add_noise, perturb_spectrum
from jaxrobust.transforms.rank_filters import bilateral_filter, mean_filter, median_filter
from jaxrobust.transforms.seam_carving import carve_seams
from jaxrobust.transforms.tv_denoising import total_variation
from jaxrobust.transforms.wavelet_denoising import shrink_wavelets

__all__ = [
    "add_noise",
    "bilateral_filter",
    "carve_seams",
    "clahe",
    "disc_mask",
    "equalise_histogram",
    "gaussian_blur",
    "grey_mix",
    "jpeg",
    "mean_filter",
    "median_filter",
    "nonlocal_means",
    "one_channel_grey",
    "partial_grey",
    "perturb_spectrum",
    "reduce_precision",
    "relight",
    "rotate",
    "scale",
    "shift_hsv",
    "shift_lab",
    "shift_xyz",
    "shift_yuv",
    "shrink_wavelets",
    "spectral_blur",
    "straight_through",
    "stretch_contrast",
    "swirl",
    "total_variation",
    "translate",
    "two_thirds_grey",
    "zoom",
]

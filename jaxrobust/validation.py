"""Validates and converts arguments. Each InputError names the cause and the fix."""

import itertools
import math
import numbers
import sys
import zlib
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxrobust.errors import InputError

_CONVERSION_BLOCK_VALUES = 2**15  # Small images are converted to floats several at a time.
# Interpolation can overshoot [0, 1] by a rounding error. Such images are accepted unchanged.
RANGE_TOLERANCE = 1e-5


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """Returns `value`, the argument `name`, as a float if it is a finite number in [low, high]."""
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, got {value!r}.")
    if not low <= float(value) <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise InputError(f"{name} must be {allowed}, got {value}.")
    return float(value)


def check_count(name: str, value: object, low: int = 1, high: int = 2**31 - 1) -> int:
    """Returns `value`, the argument `name`, as an int if it is an integer in [low, high]."""
    number = check_number(name, value, low, high)
    if not number.is_integer():
        raise InputError(f"{name} must be an integer, got {value}.")
    return int(number)


def check_image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns `shape`, the (height, width, channels) of one image, as a tuple."""
    if np.shape(shape) != (3,):
        raise InputError(f"image_shape must be (height, width, channels), got {shape!r}.")
    return tuple(check_count("Each length in image_shape", length, high=2**13) for length in shape)


def check_alpha(alpha: object) -> float:
    """Returns `alpha`, the permitted probability of a false statement, as a float."""
    value = check_number("alpha", alpha, -math.inf)
    if not 1e-15 <= value < 0.5:
        raise InputError(
            f"alpha is the probability of a false statement and must lie between 1e-15 and "
            f"0.5, got {value:g}. For 99.9% confidence, use 0.001."
        )
    return value


def check_layout(shape: tuple[int, ...]) -> None:
    """Raises InputError unless `shape` is that of an NHWC batch with 1 or 3 channels."""
    if len(shape) == 4 and shape[3] in (1, 3) and min(shape[1:3]) > 0:
        return
    hint = ""
    if len(shape) == 4 and shape[1] in (1, 3):
        hint = " These look channels-first: use images.transpose(0, 2, 3, 1)."
    elif len(shape) == 4 and shape[3] == 4:
        hint = " Drop an alpha channel with images[..., :3]."
    elif len(shape) == 3 and shape[2] in (1, 3):
        hint = " For a single image, use image[None]."
    elif len(shape) == 3:
        hint = " For grey images, add the channel axis with images[..., None]."
    elif len(shape) == 2:
        hint = " For a single grey image, use image[None, ..., None]."
    raise InputError(
        f"images must be NHWC (batch, height, width, 1 or 3 channels), got shape {shape}.{hint}"
    )


def check_images(images: ArrayLike, *, unclipped: bool = False) -> np.ndarray:
    """Returns NHWC images that are uint8, or floats in [0, 1] (any finite floats if `unclipped`).

    The dtype is kept, so a large uint8 set stays small. Callers use `convert_to_float` on demand.
    """
    try:
        array = np.asarray(images)
    except ValueError as error:
        raise InputError("images must all have the same size, in one NHWC array.") from error
    check_layout(array.shape)
    check_values(array, unclipped=unclipped)
    return array


def check_values(array: np.ndarray | jax.Array, *, unclipped: bool = False) -> None:
    """Raises InputError unless `array` is uint8, or floats in [0, 1] (finite if `unclipped`).

    Only the dtype of a traced array is checked.
    """
    if not len(array):
        raise InputError("There are no images.")
    if array.dtype == np.uint8:
        return
    if not jax.dtypes.issubdtype(array.dtype, np.floating):
        raise InputError(
            f"images must be uint8 or floats in [0, 1], got {array.dtype}. "
            "If their range is 0 to 255, use images.astype('uint8')."
        )
    if isinstance(array, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        low = float(array.min())
        high = float(array.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError("images contain NaN or infinite values.")
    if not unclipped and (low < -RANGE_TOLERANCE or high > 1 + RANGE_TOLERANCE):
        hint = (
            "Divide by 255, or pass uint8."
            if low >= 0 and high > 4
            else "If they are normalised, undo that and normalise in the model's first layer."
        )
        raise InputError(f"images must lie in [0, 1], but span {low:.4g} to {high:.4g}. {hint}")


def convert_to_float[Images: (np.ndarray, jax.Array)](images: Images) -> Images:
    """Returns `images` as float32, divided by 255 if uint8, on the host or the device."""
    converted = images.astype(np.float32)
    return converted / 255 if images.dtype == np.uint8 else converted


def round_up_to_float32(values: ArrayLike) -> np.ndarray:
    """Returns the smallest float32 number ≥ each of `values`, as float64."""
    rounded = np.asarray(values, np.float32)
    successor = np.nextafter(rounded, np.float32(np.inf))
    return np.where(rounded < np.asarray(values, float), successor, rounded).astype(float)


def check_labels(
    labels: ArrayLike, image_count: int, class_count: int | None = None, name: str = "labels"
) -> np.ndarray:
    """Returns `labels` as int64 with shape (image_count,).

    Args:
        labels: One class index for each image.
        image_count: The number of images.
        class_count: The number of the model's classes, or None if it is not known yet.
        name: The argument's name in error messages.
    """
    array = _check_indices(name, labels, image_count)
    if class_count is not None and array.max() >= class_count:
        raise InputError(
            f"Label {array.max()} is outside the model's {class_count} classes "
            f"(0 to {class_count - 1})."
        )
    return array


def derive_ids(images: ArrayLike) -> np.ndarray:
    """Returns distinct int32 ids from a checksum of each image's float32 pixels.

    An image whose checksum is in use, as by an earlier duplicate, gets the next unused id.
    """
    ids: dict[int, None] = {}  # An ordered set.
    last_ids: dict[int, int] = {}  # By checksum, so that many copies take linear time.
    images = np.asarray(images)
    blocks = np.array_split(images, images.size // _CONVERSION_BLOCK_VALUES + 1)
    for image in itertools.chain.from_iterable(map(convert_to_float, blocks)):
        checksum = zlib.crc32(image.ravel().data) % 2**31
        image_id = last_ids.get(checksum, checksum)
        while image_id in ids:
            image_id = (image_id + 1) % 2**31
        ids[image_id] = None
        last_ids[checksum] = image_id
    return np.fromiter(ids, np.int32)


def check_ids(ids: ArrayLike | None, images: np.ndarray) -> np.ndarray:
    """Returns `ids`, which select each image's noise, or `derive_ids(images)` for None."""
    image_count = len(images)
    array = _check_indices("ids", derive_ids(images) if ids is None else ids, image_count)
    if len(np.unique(array)) < image_count:
        raise InputError("ids must be distinct: images with the same id would get the same noise.")
    return array


def _check_indices(name: str, values: ArrayLike, image_count: int) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        hint = " If they are one-hot, use argmax(axis=1)." if array.ndim == 2 else ""
        raise InputError(f"{name} must have one integer per image, got shape {array.shape}.{hint}")
    if len(array) != image_count:
        raise InputError(f"There are {image_count} images but {len(array)} {name}.")
    if array.dtype.kind not in "biuf" or not np.all(array == np.floor(array.astype(float))):
        raise InputError(f"{name} must be integers, got {array.dtype} such as {array[:3]}.")
    if array.min() < 0 or float(array.max()) >= 2**31:
        raise InputError(
            f"{name} must lie between 0 and 2**31 - 1, but span {array.min()} to {array.max()}."
        )
    return array.astype(np.int64)


def is_torch_module(value: object) -> bool:
    """Returns whether `value` is a `torch.nn.Module`, without importing PyTorch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def reject_torch_module(model: object) -> None:
    """Raises InputError if the classifier `model` is a `torch.nn.Module`."""
    if is_torch_module(model):
        raise InputError(
            "model is a torch.nn.Module. Convert it first, with "
            "jaxrobust.load_model(module, image_shape=(height, width, channels))."
        )

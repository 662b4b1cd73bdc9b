"""The networks of TSS and BaRT, a cheaper one, and `NETWORKS`, the table of their properties.

Each maps normalised (N, H, W, C) images to (N, classes) logits. Padding is symmetric, as in
PyTorch, rather than "SAME", which differs at stride 2. Class and layer names are checkpoint keys.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.transforms.geometric import disc_mask

_FAN_OUT_NORMAL = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
_BATCH_NORM_EPSILON = 1e-5


class MnistNet(nn.Module):
    """TSS's MNIST network: four convolutions and three dense layers."""

    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        for width, kernel_size, stride in ((32, 3, 1), (32, 4, 2), (64, 3, 1), (64, 4, 2)):
            x = nn.relu(nn.Conv(width, (kernel_size, kernel_size), stride, padding=1)(x))
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(512)(x))
        return nn.Dense(self.classes)(x)


class ConvNorm(nn.Module):
    """A convolution and batch normalisation; after `fold_batch_norm`, one biased convolution."""

    width: int
    kernel_size: int
    stride: int = 1
    circular_padding: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        is_folded = not (self.is_initializing() or self.has_variable("params", "BatchNorm_0"))
        x = nn.Conv(
            self.width,
            (self.kernel_size, self.kernel_size),
            self.stride,
            padding="CIRCULAR" if self.circular_padding else (self.kernel_size - 1) // 2,
            use_bias=is_folded,
            kernel_init=_FAN_OUT_NORMAL,
            conv_general_dilated=_convolve_pointwise if self.kernel_size == 1 else None,
        )(x)
        if is_folded:
            return x
        return nn.BatchNorm(
            use_running_average=not train, momentum=0.9, epsilon=_BATCH_NORM_EPSILON
        )(x)


def _convolve_pointwise(
    x: jax.Array, kernel: jax.Array, strides: tuple[int, int], *_: Any, **__: Any
) -> jax.Array:
    """Computes a 1×1 convolution as a matmul, whose weight gradient is up to 10× faster on CPU."""
    return _subsample_pixels(x, strides) @ kernel[0, 0]


def _subsample_pixels(x: jax.Array, strides: tuple[int, int]) -> jax.Array:
    """Returns `x[:, :: strides[0], :: strides[1]]` as a slice rather than a gather."""
    return jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, *strides, 1))


def fold_batch_norm(params: Mapping[str, Any], batch_stats: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `params` with each `ConvNorm`'s inference-mode normalisation in its convolution."""
    if "BatchNorm_0" not in params:
        return {
            name: fold_batch_norm(layer, batch_stats[name]) if name in batch_stats else layer
            for name, layer in params.items()
        }
    values = {**params["Conv_0"], **params["BatchNorm_0"], **batch_stats["BatchNorm_0"]}
    kernel, scale, bias, mean, variance = (
        np.asarray(values[name], float) for name in ("kernel", "scale", "bias", "mean", "var")
    )
    gain = scale / np.sqrt(variance + _BATCH_NORM_EPSILON)
    return {"Conv_0": {"kernel": np.float32(kernel * gain), "bias": np.float32(bias - mean * gain)}}


class Block(nn.Module):
    """A residual block: basic, or a bottleneck with the stride on its 3×3 convolution."""

    width: int
    stride: int
    bottleneck: bool
    zero_padded_shortcut: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.bottleneck:
            layers = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            layers = [(self.width, 3, self.stride), (self.width, 3, 1)]
        residual = ConvNorm(*layers[0])(x, train)
        for layer in layers[1:]:
            residual = ConvNorm(*layer)(nn.relu(residual), train)
        changes_shape = self.stride > 1 or x.shape[-1] != residual.shape[-1]
        if changes_shape and self.zero_padded_shortcut:
            padding = (residual.shape[-1] - x.shape[-1]) // 2
            x = _subsample_pixels(x, (self.stride, self.stride))
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (padding, padding)))
        elif changes_shape:
            x = ConvNorm(residual.shape[-1], 1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + residual)


class Stem(NamedTuple):
    """The layers before a ResNet's first block. The defaults are ImageNet's.

    Attributes:
        width: The number of channels of the convolution, and of the first stage.
        kernel_size: The height and width of the convolution's kernel.
        stride: The convolution's stride.
        max_pool: Whether 3×3 max pooling with stride 2 follows.
    """

    width: int = 64
    kernel_size: int = 7
    stride: int = 2
    max_pool: bool = True


class ResNetVariant(NamedTuple):
    """The structure of one of He et al.'s residual networks.

    Attributes:
        depths: The number of blocks in each stage.
        stem: The layers before the first block.
        bottleneck: Whether its blocks are bottlenecks.
        zero_padded_shortcuts: Whether a shortcut that changes the shape takes every second pixel
            and pads the channels with zeros, half on each side (option A), instead of projecting.
    """

    depths: tuple[int, ...]
    stem: Stem = Stem()
    bottleneck: bool = False
    zero_padded_shortcuts: bool = False


class ResNet(nn.Module):
    """He et al.'s residual network."""

    classes: int
    variant: ResNetVariant

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        depths, stem, bottleneck, zero_padded_shortcuts = self.variant
        x = nn.relu(ConvNorm(stem.width, stem.kernel_size, stem.stride, name="stem")(x, train))
        if stem.max_pool:
            x = nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for stage, depth in enumerate(depths):
            width = stem.width << stage
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                name = f"stage{stage}_block{index}"
                x = Block(width, stride, bottleneck, zero_padded_shortcuts, name=name)(x, train)
        return nn.Dense(self.classes, name="head")(x.mean(axis=(1, 2)))


class ResNet7(nn.Module):
    """Three stages that each halve the resolution and add one residual convolution.

    It is wide and shallow, which suits a CPU.

    Attributes:
        classes: The number of logits.
        width: The number of channels in the first stage.
        circular_padding: Whether opposite edges of the image are adjacent, so that the network need
            not learn objects that a wrapping translation has split.
        subtract_mean: Whether it first subtracts each image's mean, which makes it invariant to
            brightness.
        disc: With `subtract_mean`, whether it reads only the circular mask, for a smoothing that
            zeroes the corners.
    """

    classes: int
    width: int = 48
    circular_padding: bool = False
    subtract_mean: bool = False
    disc: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        if self.subtract_mean:
            mask = disc_mask(x.shape[1:]) if self.disc else True
            x = jnp.where(mask, x - x.mean(axis=(1, 2), where=mask, keepdims=True), 0)
        for width, kernel_size in ((self.width, 4), (2 * self.width, 3), (4 * self.width, 3)):
            x = nn.relu(ConvNorm(width, kernel_size, 2, self.circular_padding)(x, train))
            x += nn.relu(ConvNorm(width, 3, 1, self.circular_padding)(x, train))
        return nn.Dense(self.classes, name="head")(x.mean(axis=(1, 2)))


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """A network's constructor and properties. The defaults describe a user-defined network.

    Attributes:
        constructor: Returns the Linen module for a number of classes.
        head_name: The top-level layer that computes the logits. If None, it is the layer "head" or
            else the last `nn.Dense` with an automatic name.
        min_image_size: The minimum height and width of an image in pixels.
        accepts_any_size: Whether weights for one image size may be reused for another.
        can_fold: Whether all batch normalisation is in `ConvNorm` layers, for `fold_batch_norm`.
        fingerprint_salt: Distinguishes `Model.fingerprint` from that of another network with the
            same variables.
    """

    constructor: Callable[[int], nn.Module]
    head_name: str | None = None
    min_image_size: int = 0
    accepts_any_size: bool = True
    can_fold: bool = False
    fingerprint_salt: bytes = b""


def _make_resnet_spec(module: type[nn.Module], salt: str = "", **options: Any) -> NetworkSpec:
    constructor = functools.partial(module, **options)
    return NetworkSpec(constructor, head_name="head", can_fold=True, fingerprint_salt=salt.encode())


_CIFAR_RESNETS = {
    f"resnet{6 * depth + 2}": ResNetVariant((depth, depth, depth), Stem(16, 3, 1, max_pool=False))
    for depth in (3, 5, 7, 9, 18)
}
_IMAGENET_RESNETS = {
    "resnet18": ResNetVariant((2, 2, 2, 2)),
    "resnet34": ResNetVariant((3, 4, 6, 3)),
    "resnet50": ResNetVariant((3, 4, 6, 3), bottleneck=True),
    "resnet101": ResNetVariant((3, 4, 23, 3), bottleneck=True),
    "resnet152": ResNetVariant((3, 8, 36, 3), bottleneck=True),
}
# The networks of timm, torchvision and TSS.
RESNET_VARIANTS = _CIFAR_RESNETS | _IMAGENET_RESNETS
# Their common adaptations to CIFAR.
MODIFIED_RESNET_VARIANTS = {
    **{
        f"{name}_zero_pad": variant._replace(zero_padded_shortcuts=True)
        for name, variant in _CIFAR_RESNETS.items()
    },
    **{
        name + suffix: variant._replace(stem=Stem(64, 3, 1, max_pool))
        for name, variant in _IMAGENET_RESNETS.items()
        for suffix, max_pool in (("_cifar", False), ("_cifar_max_pool", True))
    },
}

# Runs store these names.
NETWORKS: dict[str, NetworkSpec] = {
    "mnist": NetworkSpec(MnistNet, head_name="Dense_2", min_image_size=4, accepts_any_size=False),
    "resnet7": _make_resnet_spec(ResNet7),
    "resnet7_slim": _make_resnet_spec(ResNet7, width=32),
    "resnet7_wrap": _make_resnet_spec(ResNet7, width=32, circular_padding=True),
    "resnet7_level": _make_resnet_spec(ResNet7, width=32, subtract_mean=True),
    "resnet7_level_disc": _make_resnet_spec(ResNet7, width=32, subtract_mean=True, disc=True),
    **{
        name: _make_resnet_spec(ResNet, variant=variant)
        for name, variant in RESNET_VARIANTS.items()
    },
    **{
        name: _make_resnet_spec(ResNet, salt=name, variant=variant)
        for name, variant in MODIFIED_RESNET_VARIANTS.items()
    },
}

"""The U-Net of Ho et al. (NeurIPS 2020), with the tensor names of diffusers' `UNet2DModel`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

# Nested by the dots of the tensor names. Kernels are HWIO or (inputs, outputs).
Parameters = dict[str, Any]

_MAX_PERIOD = 10_000


@dataclasses.dataclass(frozen=True)
class UNet:
    """The settings that the shapes of the parameters do not determine.

    Attributes:
        group_count: The number of groups in each group normalisation.
        epsilon: Added to the variance in each group normalisation.
        head_size: The channels of one attention head, or None for a single head.
        downsample_padding: The padding before the first row and column of a strided convolution.
        frequency_shift: Subtracted from the number of frequencies in the timestep embedding.
        cosine_first: Whether the timestep embedding starts with its cosines.
    """

    group_count: int
    epsilon: float
    head_size: int | None
    downsample_padding: int
    frequency_shift: int
    cosine_first: bool

    def predict_noise(
        self, parameters: Parameters, images: jax.Array, timestep: jax.Array
    ) -> jax.Array:
        """Returns the float32 NHWC output for `images` at one scalar `timestep`."""
        embedding = self._embed_timestep(parameters["time_embedding"], timestep)
        features = _apply_convolution(parameters["conv_in"], images)
        skip_connections = [features]

        for block in _list_in_order(parameters["down_blocks"]):
            for index in range(len(block["resnets"])):
                features = self._apply_layer(block, index, features, embedding)
                skip_connections.append(features)
            if "downsamplers" in block:
                layer = block["downsamplers"]["0"]["conv"]
                features = _apply_convolution(layer, features, 2, (self.downsample_padding, 1))
                skip_connections.append(features)

        for index in range(len(parameters["mid_block"]["resnets"])):
            features = self._apply_layer(parameters["mid_block"], index, features, embedding)

        for block in _list_in_order(parameters["up_blocks"]):
            for index in range(len(block["resnets"])):
                features = jnp.concatenate([features, skip_connections.pop()], -1)
                features = self._apply_layer(block, index, features, embedding)
            if "upsamplers" in block:
                features = features.repeat(2, axis=1).repeat(2, axis=2)
                features = _apply_convolution(block["upsamplers"]["0"]["conv"], features)

        features = jax.nn.silu(self._normalize_groups(parameters["conv_norm_out"], features))
        return _apply_convolution(parameters["conv_out"], features).astype(jnp.float32)

    def _embed_timestep(self, layers: Parameters, timestep: jax.Array) -> jax.Array:
        frequency_count = len(layers["linear_1"]["weight"]) // 2
        exponents = jnp.arange(frequency_count) / (frequency_count - self.frequency_shift)
        angles = timestep * jnp.exp(-math.log(_MAX_PERIOD) * exponents)
        waves = [jnp.sin(angles), jnp.cos(angles)]
        embedding = jnp.concatenate(waves[::-1] if self.cosine_first else waves)
        for name in ("linear_1", "linear_2"):
            embedding = jax.nn.silu(_apply_dense(layers[name], embedding))
        return embedding

    def _apply_layer(
        self, block: Parameters, index: int, features: jax.Array, embedding: jax.Array
    ) -> jax.Array:
        """Applies residual layer `index` of `block`, and the attention that follows it, if any."""
        layer = block["resnets"][str(index)]
        hidden = jax.nn.silu(self._normalize_groups(layer["norm1"], features))
        hidden = _apply_convolution(layer["conv1"], hidden)
        hidden += _apply_dense(layer["time_emb_proj"], embedding)
        hidden = jax.nn.silu(self._normalize_groups(layer["norm2"], hidden))
        if "conv_shortcut" in layer:
            features = _apply_convolution(layer["conv_shortcut"], features, padding=(0, 0))
        features += _apply_convolution(layer["conv2"], hidden)
        if attention := block.get("attentions", {}).get(str(index)):
            features += self._apply_attention(attention, features)
        return features

    def _apply_attention(self, layer: Parameters, features: jax.Array) -> jax.Array:
        image_count, height, width, channel_count = features.shape
        head_shape = image_count, height * width, -1, self.head_size or channel_count
        normalized = self._normalize_groups(layer["group_norm"], features)
        query, key, value = (
            _apply_dense(layer[name], normalized).reshape(head_shape)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(query, key, value)
        return _apply_dense(layer["proj_attn"], attended.reshape(features.shape))

    def _normalize_groups(self, layer: Parameters, features: jax.Array) -> jax.Array:
        """Group normalisation, with float32 statistics. It reduces over the pixels first."""
        values = features.astype(jnp.float32)

        def average_over_groups(values: jax.Array) -> jax.Array:
            channel_means = values.mean((1, 2)).reshape(len(values), self.group_count, -1)
            group_means = channel_means.mean(-1, keepdims=True)
            return jnp.broadcast_to(group_means, channel_means.shape).reshape(len(values), 1, 1, -1)

        centered = values - average_over_groups(values)
        scale = jax.lax.rsqrt(average_over_groups(centered**2) + self.epsilon) * layer["weight"]
        return (centered * scale + layer["bias"]).astype(features.dtype)


def _list_in_order(blocks: Parameters) -> list[Parameters]:
    return [blocks[str(index)] for index in range(len(blocks))]


def _apply_dense(layer: Parameters, inputs: jax.Array) -> jax.Array:
    return inputs.astype(layer["weight"].dtype) @ layer["weight"] + layer["bias"]


def _apply_convolution(
    layer: Parameters, inputs: jax.Array, stride: int = 1, padding: tuple[int, int] = (1, 1)
) -> jax.Array:
    outputs = jax.lax.conv_general_dilated(
        inputs.astype(layer["weight"].dtype),
        layer["weight"],
        (stride, stride),
        (padding, padding),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return outputs + layer["bias"]

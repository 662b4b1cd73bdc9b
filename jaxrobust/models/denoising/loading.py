"""Reads a diffusion model that diffusers saved, from the Hugging Face Hub or a directory."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.traverse_util
import jax
import numpy as np

from jaxrobust.errors import InputError, check_choice
from jaxrobust.models.denoising.diffusion import DiffusionDenoiser
from jaxrobust.models.denoising.unet import Parameters, UNet
from jaxrobust.models.importers import hub
from jaxrobust.models.importers.tensor_files import read_tensors

# The network's config, its weights and the noise schedule, in the two layouts of a repository.
_FLAT_LAYOUT = ("config.json", "diffusion_pytorch_model.safetensors", "scheduler_config.json")
_PIPELINE_LAYOUT = (
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
    "scheduler/scheduler_config.json",
)

# The implemented values of each option. The first is diffusers' default.
_SUPPORTED_OPTIONS: dict[str, tuple] = {
    "act_fn": ("silu", "swish"),
    "attn_norm_num_groups": (None,),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "downsample_type": ("conv",),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2D",),
    "num_class_embeds": (None,),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_type": ("positional",),
    "upsample_type": ("conv",),
    "beta_schedule": ("linear", "squaredcos_cap_v2"),
    "prediction_type": ("epsilon",),
    "predict_epsilon": (True,),
    "rescale_betas_zero_snr": (False,),
    "trained_betas": (None,),
}
_BLOCK_TYPES = ("DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D")
# Later releases of diffusers renamed the attention layers.
_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def load_denoiser(source: str | os.PathLike, dtype: str = "float32") -> DiffusionDenoiser:
    """Returns the one-step denoiser of an unconditional diffusion model in pixel space.

    Args:
        source: `hf://OWNER/NAME` or a directory, with a `UNet2DModel` in safetensors format.
        dtype: "float32" or "bfloat16", for the weights and activations.
    """
    check_choice("dtype", dtype, ("float32", "bfloat16"))
    network_path, weights_path, schedule_path = _locate_files(os.fspath(source))
    try:
        options = json.loads(network_path.read_bytes())
        schedule = json.loads(schedule_path.read_bytes())
        _check_options(schedule | options)
        height, width = np.broadcast_to(options["sample_size"], 2).tolist()
        denoiser = DiffusionDenoiser(
            _make_network(options),
            (height, width, options.get("in_channels", 3)),
            jax.device_put(_convert_tensors(read_tensors(weights_path), dtype)),
            jax.device_put(np.float32(_compute_timestep_sigmas(schedule))),
        )
        jax.eval_shape(denoiser, jax.ShapeDtypeStruct((1, *denoiser.image_shape), "float32"), 0.0)
    except KeyError as error:
        raise InputError(f"denoiser {source} lacks the entry {error}.", "denoiser") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot load denoiser {source}: {error}", "denoiser") from error
    return denoiser


def _locate_files(source: str) -> list[Path]:
    if hub.is_hub_reference(source):
        is_flat = hub.download_file(source, _FLAT_LAYOUT[0]) is not None
        names = _FLAT_LAYOUT if is_flat else _PIPELINE_LAYOUT
        paths = [hub.download_file(source, name) for name in names]
    else:
        directory = Path(source).expanduser()
        if not directory.is_dir():
            raise InputError(
                f"denoiser {source} is not a directory. For a model on the Hugging Face Hub, "
                f"pass hf://{source}.",
                "denoiser",
            )
        names = _FLAT_LAYOUT if (directory / _FLAT_LAYOUT[0]).is_file() else _PIPELINE_LAYOUT
        paths = [directory / name for name in names]
    for name, path in zip(names, paths, strict=True):
        if path is None or not path.is_file():
            raise InputError(f"denoiser {source} has no file {name}.", "denoiser")
    return [path for path in paths if path]


def _check_options(options: Mapping[str, Any]) -> None:
    check_choice("_class_name", options["_class_name"], ("UNet2DModel",))
    for block_type in (*options["down_block_types"], *options["up_block_types"]):
        check_choice("each block type", block_type, _BLOCK_TYPES)
    for name, supported in _SUPPORTED_OPTIONS.items():
        if options.get(name, supported[0]) not in supported:
            raise InputError(f"{name} must be one of {supported}, got {options[name]!r}.")


def _make_network(options: Mapping[str, Any]) -> UNet:
    return UNet(
        group_count=options.get("norm_num_groups", 32),
        epsilon=options.get("norm_eps", 1e-5),
        head_size=options.get("attention_head_dim", 8),
        downsample_padding=options.get("downsample_padding", 1),
        frequency_shift=options.get("freq_shift", 0),
        cosine_first=options.get("flip_sin_to_cos", True),
    )


def _convert_tensors(tensors: Mapping[str, np.ndarray], dtype: str) -> Parameters:
    """Nests the tensors by name, and transposes kernels from (outputs, inputs, ...)."""
    converted = {}
    for name, tensor in tensors.items():
        for new_name, original_name in _ATTENTION_NAMES.items():
            name = name.replace(f".{new_name}.", f".{original_name}.")
        axes = (2, 3, 1, 0) if tensor.ndim == 4 else None
        converted[name] = tensor.transpose(axes).astype(dtype)
    return flax.traverse_util.unflatten_dict(converted, sep=".")


def _compute_timestep_sigmas(schedule: Mapping[str, Any]) -> np.ndarray:
    """Returns the noise-to-signal ratio at each timestep, in pixel units."""
    timestep_count = schedule.get("num_train_timesteps", 1000)
    if schedule.get("beta_schedule", "linear") == "linear":
        betas = np.linspace(
            schedule.get("beta_start", 1e-4), schedule.get("beta_end", 0.02), timestep_count
        )
    else:  # Nichol and Dhariwal, ICML 2021.
        times = np.linspace(0, 1, timestep_count + 1)
        signal = np.cos((times + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - signal[1:] / signal[:-1], 0.999)
    return np.sqrt(1 / np.cumprod(1 - betas) - 1) / 2

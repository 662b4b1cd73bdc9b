"""Builds the PyTorch module of a timm or transformers directory. No code in the directory runs."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxrobust.data.class_names import ClassNames, normalize_class_name
from jaxrobust.data.preprocessing import Preprocessing
from jaxrobust.errors import InputError, check_choice, format_truncated_list
from jaxrobust.models.importers.base import Normalisation
from jaxrobust.models.importers.timm_config import parse_class_names

PROCESSOR_FILE_NAME = "preprocessor_config.json"
_PROBE_COLOR = (51, 102, 204)
_CONVNEXT_SQUASH_SIZE = 384  # From this size, ConvNeXt's processor resizes without cropping.


@dataclasses.dataclass(frozen=True)
class Metadata:
    """How a pretrained module is used.

    Attributes:
        image_shape: The (H, W, C) that it was trained on.
        normalisation: The mean and std, in pixel units and in RGB order.
        preprocessing: The resize and crop of image files.
        class_names: The name of each logit, if stated.
        is_bgr: Whether the module takes its channels in reverse order.
    """

    image_shape: tuple[int, ...]
    normalisation: Normalisation
    preprocessing: Preprocessing
    class_names: ClassNames | None
    is_bgr: bool = False


def load_timm_module(directory: Path) -> tuple[Any, Metadata]:
    """Returns the module in a directory with timm's `config.json`, and its metadata."""
    import timm

    module = timm.create_model(f"local-dir:{directory}", pretrained=True)
    config = timm.data.resolve_model_data_config(module)
    channel_count, height, width = config["input_size"]
    crop_mode = check_choice("Its crop_mode", config["crop_mode"], ("center", "squash"))
    preprocessing = Preprocessing(
        config["crop_pct"], config["interpolation"], crop_mode == "squash"
    )
    return module, Metadata(
        (height, width, channel_count),
        (config["mean"], config["std"]),
        preprocessing,
        parse_class_names(module.pretrained_cfg.get("label_names")),
    )


def load_transformers_module(directory: Path) -> tuple[Any, Metadata]:
    """Returns the image classifier in a directory that transformers saved, and its metadata."""
    import torch
    import transformers

    options = {"trust_remote_code": False, "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(directory, **options)
    # Quantisers and other attention implementations can download and run kernels.
    if getattr(config, "quantization_config", None):
        raise InputError("Its config.json has a quantization_config, which is not supported.")
    module, report = transformers.AutoModelForImageClassification.from_pretrained(
        directory,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:
        raise InputError(
            "It is not a trained image classifier: its weights lack "
            f"{format_truncated_list(sorted(report['missing_keys']))}."
        )
    if not (directory / PROCESSOR_FILE_NAME).is_file():
        raise InputError(f"It has no {PROCESSOR_FILE_NAME}, which states its normalisation.")
    processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
    names = tuple(normalize_class_name(config.id2label[i]) for i in range(config.num_labels))
    is_unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(names))
    return module, _inspect_processor(processor, None if is_unnamed else names)


def _inspect_processor(processor: Any, class_names: ClassNames | None) -> Metadata:
    """Measures the normalisation on uniform images, since each processor has its own options."""
    images = [Image.new("RGB", (64, 64), color) for color in ("black", "white", _PROBE_COLOR)]
    outputs = np.asarray(processor(images, return_tensors="pt")["pixel_values"], float)
    _, channel_count, height, width = outputs.shape
    black, white, probe = outputs[:, :, height // 2, width // 2]
    color = (probe - black) / (white - black) * 255
    is_bgr = np.allclose(color, _PROBE_COLOR[::-1], atol=1)
    if not is_bgr and not np.allclose(color, _PROBE_COLOR, atol=1):
        raise InputError(f"{type(processor).__name__} does more than normalise each channel.")
    std = 1 / (white - black)
    order = slice(None, None, -1 if is_bgr else 1)
    # The rounding restores the stated values from their float32 images.
    mean, std = ([float(f"{x + 0:.6g}") for x in values[order]] for values in (-black * std, std))
    return Metadata(
        (height, width, channel_count),
        (mean, std),
        _read_preprocessing(processor, height),
        class_names,
        bool(is_bgr),
    )


def _read_preprocessing(processor: Any, crop_height: int) -> Preprocessing:
    fields = processor.to_dict()
    interpolation = Image.Resampling(fields.get("resample", Image.Resampling.BILINEAR)).name.lower()
    size = fields.get("size") or {}
    shortest_edge = size.get("shortest_edge")
    if crop_fraction := fields.get("crop_pct"):
        if (
            processor.__class__.__name__.startswith("ConvNext")
            and crop_height >= _CONVNEXT_SQUASH_SIZE
        ):
            return Preprocessing(1, interpolation, squash=True)
        return Preprocessing(crop_fraction, interpolation, squash=not shortest_edge)
    resized_height = shortest_edge or size.get("height") or crop_height
    return Preprocessing(crop_height / resized_height, interpolation, squash=not shortest_edge)

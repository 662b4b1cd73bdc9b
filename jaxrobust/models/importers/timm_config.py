"""Reads the `config.json` that timm stores beside a model's weights."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxrobust.data.class_names import ClassNames, normalize_class_name
from jaxrobust.data.preprocessing import Preprocessing
from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.base import Normalisation
from jaxrobust.models.model import Model
from jaxrobust.models.networks import RESNET_VARIANTS
from jaxrobust.validation import check_count

# Arguments of timm's ResNet that affect only training, or whose value the tensors' shapes show.
_IGNORED_ARGUMENTS = {
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
    *("num_classes", "in_chans", "img_size", "layers"),
}
# The only values of the other arguments that `networks.ResNet` implements.
_SUPPORTED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "global_pool": ("avg", "fast", "fastavg"),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "output_stride": (32,),
    "cardinality": (1,),
    "base_width": (64,),
    "stem_width": (64,),
    "stem_type": ("",),
    "replace_stem_pool": (False,),
    "block_reduce_first": (1,),
    "down_kernel_size": (1,),
    "avg_down": (False,),
    "channels": ([64, 128, 256, 512],),
    "block_args": ({},),
    "crop_mode": ("center",),
}


class NotBuiltInError(InputError):
    """A `config.json` describes a network that only timm implements."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} To convert it with timm, name its directory.")


@dataclasses.dataclass(frozen=True)
class TimmConfig:
    """The metadata in a `config.json`, which the tensors do not determine.

    Attributes:
        architecture: A key of `RESNET_VARIANTS`.
        normalisation: The mean and std, in pixel units.
        preprocessing: The resize and crop of image files.
        image_size: The height and width in pixels, if stated.
        class_names: The name of each logit, if stated.
    """

    architecture: str
    normalisation: Normalisation
    preprocessing: Preprocessing
    image_size: tuple[int, ...] | None
    class_names: ClassNames | None

    def apply_to_model(self, model: Model) -> Model:
        """Returns `model` with this metadata. Raises InputError if it describes another model."""
        architecture = model.architecture
        names = self.class_names
        if architecture.name != self.architecture:
            raise InputError(
                f"Its tensors are a {architecture.name}'s, but the config.json beside them "
                f"describes a {self.architecture}. Move one of the files to another directory."
            )
        if names and len(names) != architecture.classes:
            raise InputError(
                f"Its config.json has {len(names)} label_names for {architecture.classes} classes."
            )
        *image_size, channels = architecture.image_shape
        architecture = dataclasses.replace(
            architecture,
            image_shape=(*(self.image_size or image_size), channels),
            class_names=names or architecture.class_names,
        )
        return Model(architecture, model.variables, self.preprocessing)


def read_timm_config(path: Path) -> TimmConfig | None:
    """Returns the metadata at `path`, or None if the file is missing or is not timm's."""
    if not path.is_file():
        return None
    try:
        fields = json.loads(path.read_bytes())
        is_timm = "architecture" in fields and ("pretrained_cfg" in fields or "mean" in fields)
        return _parse_config(fields) if is_timm else None
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is corrupt: {error!r}") from error


def _parse_config(document: dict[str, Any]) -> TimmConfig:
    # Top-level fields take precedence. Older files have no other level.
    fields = document.get("pretrained_cfg", {}) | document
    # Some of timm's variants have a ResNet's tensors, but compute another function.
    name = fields["architecture"]
    if name not in RESNET_VARIANTS:
        raise NotBuiltInError(f"Its architecture, {name!r}, is not a built-in network.")
    arguments = [(key, fields.get(key)) for key in ("global_pool", "crop_mode")]
    arguments += (fields.get("model_args") or {}).items()
    if unsupported := [
        f"{key}={value!r}"
        for key, value in arguments
        if key not in _IGNORED_ARGUMENTS and value not in (None, *_SUPPORTED_ARGUMENTS.get(key, ()))
    ]:
        raise NotBuiltInError(
            f"Its config.json sets {format_truncated_list(unsupported)}, which is not implemented "
            f"for {name}."
        )
    # These fallbacks are timm's.
    preprocessing = Preprocessing(
        fields.get("crop_pct") or 0.875, fields.get("interpolation") or "bicubic"
    )
    _, height, width = fields.get("input_size") or (None, None, None)
    image_size = None
    if height:
        image_size = tuple(check_count("Its input_size", length) for length in (height, width))
    class_names = parse_class_names(fields.get("label_names") or fields.get("labels"))
    return TimmConfig(name, (fields["mean"], fields["std"]), preprocessing, image_size, class_names)


def parse_class_names(names: Any) -> ClassNames | None:
    """Returns timm's `label_names`, which is a list, a dict by decimal index, or None."""
    if isinstance(names, dict):
        names = [names[str(index)] for index in range(len(names))]
    return tuple(normalize_class_name(str(name)) for name in names) if names else None

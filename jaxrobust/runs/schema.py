"""The keys of everything that a run stores. Python names can change, and these strings cannot.

To store a new attribute, add one `Field` with the `legacy` value that older runs implied:

    Field("clip", legacy=False)

Older records then read as if they had that value, and their rows stay valid. To rename an
attribute, keep the key and set `attribute`. This module imports no JAX, so the command starts fast.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

type Json = dict[str, Any]

FORMAT = 2
REQUIRED: Any = object()  # The `legacy` value of a field that every format stores.


class StratifiedSelection(TypedDict):
    """The test images that a limit selected from data that is ordered by class.

    Attributes:
        ids: The image ids of the last launch, or None if it selected all.
        max_limit: The largest limit of any launch.
    """

    ids: list[int] | None
    max_limit: int


class About(TypedDict, total=False):
    """What reports need besides a scoring stage's settings. Older records lack some of the keys.

    Attributes:
        training: The settings of the run that trained the model, if one did.
        kind: The `kind` of the test data.
        source: The fingerprint of the test data before it was adapted to the model.
        limit: The number of images that the last launch selected.
        crop_fraction: With `interpolation` and `squash`, the preprocessing of image files.
        planned: For `attack`, the hash of each setting of the last launch.
    """

    training: Json | None
    kind: str
    image_shape: list[int]
    source: str
    class_names: list[str] | None
    caveats: list[str]
    limit: int
    crop_fraction: float
    interpolation: str
    squash: bool
    stratified: StratifiedSelection
    planned: list[str]


class CodeDescription(TypedDict):
    """What `code_identity` compares to recognise user-defined code.

    Attributes:
        versions: The versions of the libraries under which `trace` was computed.
        trace: A hash of its trace and, for opaque code, of its source and bytecode.
        source: A hash of the reachable source text and values.
        outputs: A few signed sums of its outputs on fixed inputs.
    """

    versions: dict[str, str]
    trace: str
    source: str
    outputs: list[float]


class CodeEntry(CodeDescription):
    """A description with the `id` that settings use for it, which is None if format 1 had none."""

    id: str | None


class Record(TypedDict):
    """The contents of `STAGE.json`, after migration.

    Attributes:
        format: The file's format number. Rows without a digest count only in format 1.
        settings: What a later launch must match.
        config: The config of the last launch.
        about: What a report needs besides the settings.
        relative_paths: The config's paths relative to the run directory, by dotted field name.
        code: The identity of each piece of user-defined code that the settings refer to.
        images: By image id, a digest of each scored image that `settings` does not fully cover.
    """

    format: int
    settings: Json
    config: Json
    about: About
    versions: dict[str, str]
    devices: list[str]
    relative_paths: NotRequired[dict[str, str]]
    code: NotRequired[list[CodeEntry]]
    images: NotRequired[dict[str, str]]


@dataclasses.dataclass(frozen=True)
class Field:
    """One stored key.

    Attributes:
        key: The JSON key.
        attribute: The Python attribute that holds the value, if its name is not `key`.
        legacy: The JSON value that a record without `key` implies.
    """

    key: str
    attribute: str = ""
    legacy: Any = REQUIRED


class Schema:
    """The stored keys of one class.

    Args:
        name: The key under which settings hold it, or the value of its "kind" key.
        fields: Its keys. A string is short for `Field(string)`.
        unstored: The attributes that do not affect results, or that are stored elsewhere.
    """

    def __init__(self, name: str, *fields: str | Field, unstored: tuple[str, ...] = ()) -> None:
        declared = [Field(field) if isinstance(field, str) else field for field in fields]
        self.name = name
        self.legacy_values = {
            field.key: field.legacy for field in declared if field.legacy is not REQUIRED
        }
        self._attributes = {field.key: field.attribute or field.key for field in declared}
        self._known_attributes = {*self._attributes.values(), *unstored}

    def encode(self, value: Any) -> Json:
        """Returns the attributes of a dataclass or named tuple under their stored keys.

        Raises:
            TypeError: If it has an undeclared attribute, whose change would not invalidate rows.
        """
        names = getattr(value, "_fields", None) or _list_field_names(value)
        if undeclared := sorted({*names} - self._known_attributes):
            raise TypeError(
                f"{type(value).__name__} has the attributes {undeclared}. Declare them in the "
                f"schema {self.name!r} of {__name__}."
            )
        return {key: getattr(value, attribute) for key, attribute in self._attributes.items()}

    def decode(self, stored: Mapping[str, Any]) -> Json:
        """Returns the constructor's keyword arguments, with tuples for lists."""
        return {
            attribute: tuple(stored[key]) if isinstance(stored[key], list) else stored[key]
            for key, attribute in self._attributes.items()
            if key in stored
        }


THREAT = Schema(
    "threat",
    *("rotation", "scaling", "brightness", "contrast", "translation", "blur", "l2", "linf"),
    Field("clip", legacy=False),
    unstored=("path", "padding"),
)
SMOOTHING = Schema("smoothing", "pixel", "brightness", "contrast", "translation", "blur", "disc")
BARRAGE = Schema(
    "barrage",
    *("k", "without", "backend", "scale_filters"),
    unstored=("extra", "gradient", "surrogates", "tile_size", "chain_key"),
)
ENSEMBLE = Schema("ensemble", "samples", "rule", "alpha", Field("max_samples", legacy=None))
ANCHORS = Schema("anchors", "count", "parts", "batch")
VOTES = Schema("votes", "label", "successes", "draws")
ARCHITECTURE = Schema(
    "model",
    *("name", "classes", "image_shape", "mean", "std", "class_names"),
    Field("dtype", legacy="float32"),
    unstored=("spec",),
)
SURROGATE_ARCHITECTURE = Schema(
    "architecture", "image_shape", "scale_filters", "widths", "residual"
)
AUGMENTATION = Schema(
    "augmentation",
    *("shift", "flip", "copies", "rotation", "scaling", "saturation", "translation"),
    Field("brightness", legacy=None),
    Field("contrast", legacy=None),
    unstored=("defense", "augmix"),
)
ADVERSARY = Schema("adversary", "attack", "steps", "samples", "ensemble", "norm", "radius")

_SCHEDULE = ("seed", "epochs", "batch_size", "steps", "optimizer", "learning_rate", "weight_decay")
CLASSIFIER_TRAINING = Schema(
    "training",
    *_SCHEDULE,
    *("model", "augmentation", "consistency", "entropy", "adversary"),
    Field("ensemble", legacy=False),
    Field("augmix", legacy=0.0),
)
SURROGATE_TRAINING = Schema(
    "surrogate_training", *_SCHEDULE, "architecture", unstored=("transform", "backend")
)
CHECKPOINT = Schema("checkpoint", "variables", "optimizer")  # The names of the Orbax items.

# By the name of the Python class. When a class is renamed, only its key in this table changes.
_ATTACK_COMPONENTS = {
    "Attack": Schema("Attack", "loss", "estimator", "update", "steps", "random_start"),
    "Loss": Schema("Loss", "formula", "average"),
    "EoT": Schema("EoT", "samples", "shared_chain", "gradient", "normalise"),
    "Medoid": Schema("Medoid", "samples", "shared_chain", "gradient", "normalise"),
    "SPSA": Schema("SPSA", "samples", "delta"),
    "Ascent": Schema("Ascent", "size"),
    "AggMo": Schema("AggMo", "size", "damping", "signed", "decay"),
    "Auto": Schema("Auto"),
    "MultiTargeted": Schema("MultiTargeted", "steps", "target_count", "ascent_count", "gradient"),
    "Square": Schema("Square", "steps", "initial_area"),
}
PARAMETER_SEARCH = Schema("search", "steps", unstored=("name", "attempts", "samples"))

_SCHEMAS = {
    value.name: value
    for value in (*globals().values(), *_ATTACK_COMPONENTS.values())
    if isinstance(value, Schema)
}


def encode_attack(component: Any) -> Json:
    """Returns the stored keys and values of an attack, or of its loss, estimator or update rule.

    A dataclass without a schema is stored under its class name with all of its fields. Declare one
    in `_ATTACK_COMPONENTS` before renaming or extending such a class, or its runs are recomputed.
    """
    class_name = type(component).__name__
    schema = _ATTACK_COMPONENTS.get(class_name) or Schema(class_name, *_list_field_names(component))
    return {"kind": schema.name} | {
        key: encode_attack(value) if dataclasses.is_dataclass(value) else value
        for key, value in schema.encode(component).items()
    }


def get_legacy_values(key: str, stored: Json) -> Json:
    """Returns the implied values of the keys that `stored`, the object under `key`, may lack."""
    schema = _SCHEMAS.get(stored.get("kind", key))
    return schema.legacy_values if schema else {}


def get_settings_key(stage: str, settings: Json) -> str:
    """Returns the name of the schema of a stage's top-level settings, or "" if it has none."""
    if stage != "train":
        return ""
    return (SURROGATE_TRAINING if "architecture" in settings else CLASSIFIER_TRAINING).name


def _list_field_names(instance: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(instance)]

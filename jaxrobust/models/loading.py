"""The table of importers, which load models that other libraries saved.

To support a new kind of source, add an `Importer` to `IMPORTERS`. Run directories belong to a
higher layer: `runs.loading.load_model` reads a source as one if no importer recognises it.
"""

from collections.abc import Collection

from jaxrobust.errors import InputError
from jaxrobust.models.importers import bundled, hub, pretrained, torch_module, weights_file
from jaxrobust.models.importers.base import Importer, ImportOptions, Normalisation
from jaxrobust.models.importers.onnx.importer import import_onnx_file, is_onnx_file
from jaxrobust.models.model import Model
from jaxrobust.validation import is_torch_module

# The first match is used, so a specific file type precedes the last entry, which takes any file.
IMPORTERS = (
    Importer("timm/NAME or hf://OWNER/NAME", hub.is_hub_reference, hub.import_hub_model),
    Importer(
        "a downloaded model directory",
        weights_file.is_model_directory,
        pretrained.import_model_directory,
    ),
    Importer("a torch.nn.Module", is_torch_module, torch_module.import_torch_module),
    Importer("an .onnx file", is_onnx_file, import_onnx_file),
    Importer("a weights file", weights_file.is_file_path, weights_file.import_weights_file),
    Importer("the name of a bundled model", bundled.is_bundled_name, bundled.import_bundled_model),
)


def find_importer(source: object) -> Importer | None:
    """Returns the first importer that recognises `source`, or None. Nothing is downloaded."""
    return next((importer for importer in IMPORTERS if importer.recognises(source)), None)


def is_importable(source: object) -> bool:
    """Returns whether an importer recognises `source`, which it may still fail to load."""
    return find_importer(source) is not None


def import_model(
    source: object,
    normalisation: Normalisation | None = None,
    *,
    fine_tuning: bool = False,
    recorded_fingerprints: Collection[str] = (),
    state_dict_key: str | None = None,
    network: str | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> Model:
    """Returns the model at `source` with its metadata: on the host, in float32, and not folded.

    The other arguments are the attributes of `ImportOptions`.

    Raises:
        InputError: If no importer recognises `source`, or its contents are invalid.
    """
    importer = find_importer(source)
    if importer is None:
        descriptions = "; ".join(entry.description for entry in IMPORTERS)
        raise InputError(f"Cannot import {source}. It must be one of: {descriptions}.")
    options = ImportOptions(
        normalisation=normalisation,
        fine_tuning=fine_tuning,
        recorded_fingerprints=recorded_fingerprints,
        state_dict_key=state_dict_key,
        network=network,
        image_shape=image_shape,
    )
    return importer.load(source, options)

"""Imports a timm or transformers directory through PyTorch, and caches the export."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxrobust.data.preprocessing import Preprocessing
from jaxrobust.errors import InputError, summarize_error
from jaxrobust.models.importers import import_cache
from jaxrobust.models.importers.base import ImportOptions, require_inference_options
from jaxrobust.models.importers.pretrained_modules import (
    PROCESSOR_FILE_NAME,
    Metadata,
    load_timm_module,
    load_transformers_module,
)
from jaxrobust.models.importers.timm_config import NotBuiltInError, read_timm_config
from jaxrobust.models.importers.torch_module import EXPORT_FILE_NAME, convert_module, read_export
from jaxrobust.models.importers.torch_runner import TorchRunner, make_missing_extra_error
from jaxrobust.models.importers.weights_file import (
    CONFIG_FILE_NAME,
    find_weights_file,
    read_model_files,
)
from jaxrobust.models.model import Model

_METADATA_FILE_NAME = "metadata.json"


def import_model_directory(source: str | Path, options: ImportOptions) -> Model:
    """Returns the model in a directory for which `is_model_directory` is true."""
    return import_pretrained(find_weights_file(source), options, str(source))


def import_pretrained(weights_path: Path, options: ImportOptions, source_name: str) -> Model:
    """Returns the model in a directory with the layout of a Hub repository.

    A built-in network is read directly. Any other is exported by PyTorch, once.

    Args:
        weights_path: The directory's weights file.
        options: Its normalisation and image shape take precedence over those of the directory.
        source_name: The source as the user gave it, for error messages.
    """
    config_path = weights_path.with_name(CONFIG_FILE_NAME)
    try:
        if is_transformers_config(config_path):
            return _import_with_cache(weights_path, options, "transformers")
        try:
            read_timm_config(config_path)
        except NotBuiltInError:
            return _import_with_cache(weights_path, options, "timm")
    except InputError as error:
        raise InputError(f"Cannot load {source_name}. {error}", error.parameter) from error
    return read_model_files(weights_path, options, source_name)


def is_transformers_config(path: Path) -> bool:
    """Returns whether `path` is the `config.json` of a transformers model."""
    try:
        fields = json.loads(path.read_bytes())
    except OSError, ValueError:
        return False
    return isinstance(fields, dict) and "model_type" in fields and "pretrained_cfg" not in fields


def _import_with_cache(weights_path: Path, options: ImportOptions, library: str) -> Model:
    require_inference_options(options)
    paths = [weights_path, *map(weights_path.with_name, (CONFIG_FILE_NAME, PROCESSOR_FILE_NAME))]
    digests = [import_cache.hash_file(path) for path in paths if path.is_file()]
    # An export at the directory's own image shape also serves a caller who names that shape.
    for key_shape in dict.fromkeys((None, options.image_shape)):
        entry = import_cache.get_entry_path(digests, key_shape)
        if (entry / EXPORT_FILE_NAME).is_file():
            metadata = _read_metadata(entry)
            image_shape = key_shape or metadata.image_shape
            if options.image_shape in (None, image_shape):
                normalisation = options.normalisation or metadata.normalisation
                model, _ = read_export(entry / EXPORT_FILE_NAME, image_shape, normalisation)
                return _attach_metadata(model, metadata)

    module, metadata = _load_module(weights_path.parent, library)
    image_shape = options.image_shape or metadata.image_shape
    key_shape = None if image_shape == metadata.image_shape else image_shape
    runner = TorchRunner(module, image_shape, metadata.is_bgr)
    with import_cache.create_entry(import_cache.get_entry_path(digests, key_shape)) as directory:
        model = convert_module(runner, options.normalisation or metadata.normalisation, directory)
        (directory / _METADATA_FILE_NAME).write_text(json.dumps(dataclasses.asdict(metadata)))
        return _attach_metadata(model, metadata)


def _load_module(directory: Path, library: str) -> tuple[Any, Metadata]:
    load = load_timm_module if library == "timm" else load_transformers_module
    try:
        return load(directory)
    except ImportError as error:
        action = f"It is not a built-in network, so converting this {library} model"
        raise make_missing_extra_error(action, error) from error
    except InputError:
        raise
    except Exception as error:  # Neither library has an exception type for an invalid model.
        raise InputError(f"{library} cannot load it: {summarize_error(error)}") from error


def _read_metadata(entry: Path) -> Metadata:
    fields = json.loads((entry / _METADATA_FILE_NAME).read_text())
    fields["image_shape"] = tuple(fields["image_shape"])
    fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
    return Metadata(**fields)


def _attach_metadata(model: Model, metadata: Metadata) -> Model:
    names = metadata.class_names
    if names and len(names) != model.architecture.classes:
        raise InputError(
            f"Its config.json names {len(names)} classes, but it has {model.architecture.classes}."
        )
    architecture = dataclasses.replace(model.architecture, class_names=names)
    return Model(architecture, model.variables, metadata.preprocessing)

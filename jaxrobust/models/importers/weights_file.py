"""Imports a weights file, or a directory with the layout of a Hugging Face Hub repository."""

import contextlib
from pathlib import Path

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.base import ImportOptions
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.models.importers.state_dict import convert_state_dict
from jaxrobust.models.importers.tensor_files import Tensors, read_state_dicts
from jaxrobust.models.importers.timm_config import TimmConfig, read_timm_config
from jaxrobust.models.importers.weight_selection import list_candidates, make_choice_error
from jaxrobust.models.model import Model

CONFIG_FILE_NAME = "config.json"
SAFETENSORS_FILE_NAME = "model.safetensors"
PYTORCH_FILE_NAME = "pytorch_model.bin"
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".pth.tar")


def is_file_path(source: object) -> bool:
    """Returns whether `source` is the path of an existing file."""
    return isinstance(source, str | Path) and Path(source).expanduser().is_file()


def is_model_directory(source: object) -> bool:
    """Returns whether `source` is a directory with weights files, other than a run directory."""
    return isinstance(source, str | Path) and bool(_list_weights_files(source))


def import_weights_file(source: str | Path, options: ImportOptions) -> Model:
    """Returns the model in a safetensors file or a PyTorch checkpoint."""
    return read_model_files(Path(source).expanduser(), options, str(source))


def find_weights_file(source: str | Path) -> Path:
    """Returns the weights file of a directory for which `is_model_directory` is true."""
    paths = _list_weights_files(source)
    if len(paths) > 1:
        raise InputError(
            f"{source} has several weights files. Name one of {format_truncated_list(paths)}."
        )
    return paths[0]


def read_model_files(weights_path: Path, options: ImportOptions, source_name: str) -> Model:
    """Returns the model in a weights file, with the metadata of timm's `config.json` beside it.

    Args:
        weights_path: A safetensors file or a PyTorch checkpoint, with any name.
        options: Its normalisation takes precedence over that of `config.json`.
        source_name: The source as the user gave it, for error messages.
    """
    state_dicts = read_state_dicts(weights_path)
    try:
        metadata = read_timm_config(weights_path.with_name(CONFIG_FILE_NAME))
        candidates = list_candidates(state_dicts, options.state_dict_key)
        if len(candidates) == 1:
            return _make_model(candidates[0].tensors, metadata, options)
        if options.recorded_fingerprints:  # Release 0.2.0 loaded the first without asking.
            with contextlib.suppress(InputError):
                model = _make_model(candidates[0].tensors, metadata, options)
                if model.fingerprint() in options.recorded_fingerprints:
                    return model
        raise make_choice_error(candidates)
    except InputError as error:
        raise InputError(f"Cannot load {source_name}. {error}", error.parameter) from error


def _make_model(tensors: Tensors, metadata: TimmConfig | None, options: ImportOptions) -> Model:
    if not tensors:
        raise InputError(f"The selected weights are empty, or a pickled module. {MODULE_ROUTE}")
    if metadata is None:
        return convert_state_dict(tensors, options)
    options = options._replace(normalisation=options.normalisation or metadata.normalisation)
    return metadata.apply_to_model(convert_state_dict(tensors, options))


def _list_weights_files(source: str | Path) -> list[Path]:
    """Returns the file with the Hub's name, or else all weights files beside a `config.json`."""
    directory = Path(source).expanduser()
    for name in (SAFETENSORS_FILE_NAME, PYTORCH_FILE_NAME):
        if (directory / name).is_file():
            return [directory / name]
    is_run_directory = (directory / "train.json").is_file()
    if is_run_directory or not (directory / CONFIG_FILE_NAME).is_file():
        return []
    return sorted(path for path in directory.iterdir() if path.name.endswith(_WEIGHTS_SUFFIXES))

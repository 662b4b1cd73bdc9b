"""Loads trained models and surrogates from run directories and weight files."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from numpy.typing import ArrayLike

from jaxrobust.defenses.surrogate import Surrogate, SurrogateArchitecture
from jaxrobust.errors import InputError
from jaxrobust.models import Architecture, Model
from jaxrobust.models.importers.base import Normalisation, require_image_shape
from jaxrobust.models.loading import import_model, is_importable
from jaxrobust.runs import schema
from jaxrobust.runs.checkpoints import is_training_finished, load_final_variables
from jaxrobust.runs.code_identity import get_versions
from jaxrobust.runs.custom_code import identify_network
from jaxrobust.runs.directory import (
    PathLike,
    list_surrogate_runs,
    read_record,
    require_record,
    resolve_workdir,
)
from jaxrobust.runs.schema import Record
from jaxrobust.validation import check_image_shape, is_torch_module


def load_model(
    source: PathLike | Any,
    *,
    image_shape: Sequence[int] | None = None,
    dtype: str = "float32",
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    network: str | None = None,
    state_dict_key: str | None = None,
    fold: bool = True,
) -> Model:
    """Returns a classifier of NHWC images in pixel units, in inference mode.

    Args:
        source: A run directory where `jaxrobust train` has finished; a `.safetensors` file or a
            PyTorch checkpoint; an `.onnx` file; or a timm or transformers classifier on the Hugging
            Face Hub, as `timm/NAME`, `hf://OWNER/NAME`, either with `@REVISION`, or a downloaded
            directory. No code in any of them is run. It may also be a `torch.nn.Module` that takes
            NCHW images.
        image_shape: The (H, W, C) of the images. Required unless the source states it.
        dtype: "float32" or "bfloat16". The first layer and the logits stay float32.
        mean: With `std`, the normalisation that the network was trained with. One value, or one
            for each channel. Required unless the source states it, or is a module that takes
            pixel units.
        std: See `mean`.
        network: For a run that trained a user-defined network, its `FILE.py:NAME`. For a
            checkpoint whose tensors fit several built-in networks, the name of one.
        state_dict_key: For a checkpoint with several sets of weights, the key of the one to load,
            such as "state_dict_ema". The error without it lists the keys.
        fold: Whether to merge batch normalisation into the convolutions. Pass False to fine-tune.
    """
    normalisation = make_normalization(mean, std)
    if isinstance(source, os.PathLike):
        source = os.fspath(source)
    if not isinstance(source, str) and not is_torch_module(source):
        raise InputError(
            f"source must be a path, a name or a torch.nn.Module, got {type(source).__name__}."
        )
    shape = None if image_shape is None else check_image_shape(image_shape)
    model = read_stored_model(source, normalisation, network, state_dict_key, shape)
    if shape is not None:
        model = _set_image_shape(model, shape)
    return model.prepare_for_inference(dtype, fold)


def _set_image_shape(model: Model, image_shape: tuple[int, ...]) -> Model:
    """Returns `model` with `image_shape`, or raises InputError if it cannot take such images."""
    architecture = model.architecture
    if not architecture.spec.accepts_any_size or image_shape[2] != architecture.image_shape[2]:
        require_image_shape(image_shape, architecture.image_shape)
    architecture = dataclasses.replace(architecture, image_shape=image_shape)
    return dataclasses.replace(model, architecture=architecture)


def make_normalization(mean: ArrayLike | None, std: ArrayLike | None) -> Normalisation | None:
    """Returns (mean, std), or None if both are None."""
    if (mean is None) != (std is None):
        raise InputError("Pass both mean and std, or neither.")
    return None if std is None else (mean, std)


def read_stored_model(
    source: Any,
    normalisation: Normalisation | None,
    network: str | None,
    state_dict_key: str | None = None,
    image_shape: tuple[int, ...] | None = None,
) -> Model:
    """Returns the model with its weights as stored, on the host. See `load_model`."""
    if is_importable(source):
        return import_model(
            source,
            normalisation,
            state_dict_key=state_dict_key,
            network=network,
            image_shape=image_shape,
        )
    workdir = resolve_workdir(source)
    record = read_record(workdir, "train")
    if record is None or "model" not in record["settings"]:
        raise InputError(
            f"{workdir} holds no trained model. Run jaxrobust train there first, or name a run, "
            "a weights file, timm/NAME or hf://OWNER/NAME."
        )
    if not is_training_finished(workdir, record):
        raise InputError(
            f"Training in {workdir} has not finished. Run jaxrobust train there to resume it."
        )
    if normalisation:
        raise InputError(
            f"The run in {workdir} stores its normalisation. mean and std are only for a weights "
            "file."
        )
    if state_dict_key is not None:
        raise InputError(f"state_dict_key is only for a checkpoint, but {workdir} is a run.")
    architecture = _decode_architecture(workdir, record, network)
    variables = load_final_variables(workdir, record, architecture.get_variable_shapes())
    return Model(architecture, variables)


def load_surrogates(source: PathLike) -> dict[str, Surrogate]:
    """Returns the finished surrogates in the run directory `source`, by transform name."""
    workdir = resolve_workdir(source)
    finished_runs = [
        run
        for run in list_surrogate_runs(workdir)
        if is_training_finished(run, require_record(run, "train"))
    ]
    if not finished_runs:
        raise InputError(
            f"{workdir} holds no finished surrogates. Train them there with the experiment "
            '"surrogates".',
            parameter="surrogates",
        )
    return {run.name: load_surrogate(run) for run in finished_runs}


def load_surrogate(workdir: Path) -> Surrogate:
    """Returns the finished surrogate in `workdir`, one of `list_surrogate_runs`."""
    record = require_record(workdir, "train")
    settings = record["settings"]
    fields = schema.SURROGATE_ARCHITECTURE.decode(settings["architecture"])
    architecture = SurrogateArchitecture(**fields)
    parameter_vectors = jax.ShapeDtypeStruct((1, settings["numbers"]), "float32")
    shapes = jax.eval_shape(architecture.init, jax.random.key(0), parameter_vectors)
    return Surrogate(architecture, jax.device_put(load_final_variables(workdir, record, shapes)))


def _decode_architecture(workdir: Path, record: Record, network: str | None) -> Architecture:
    """Returns the trained architecture. Only the caller's `network` is ever imported."""
    stored = record["settings"]["model"]
    if ":" in str(stored["name"]):
        if network is None:
            raise InputError(
                f"The run in {workdir} uses the custom network {stored['name']!r}. Code that a run "
                "directory references is not imported automatically. If you trust this code, pass "
                f"network={stored['name']!r}.",
                parameter="network",
            )
        stored = stored | {"name": network}
    architecture = Architecture(**schema.ARCHITECTURE.decode(stored))
    if "network" in record["settings"] and not _is_trained_network(record, architecture):
        raise InputError(f"{network} is no longer the network that {workdir} trained. Restore it.")
    return architecture


def _is_trained_network(record: Record, architecture: Architecture) -> bool:
    """Returns whether a user-defined network still computes what `record` trained."""
    identity = identify_network(architecture)
    code_id = record["settings"]["network"]["code"]
    if identity.trace_digest == code_id:
        return True
    if entries := [entry for entry in record.get("code", ()) if entry["id"] == code_id]:
        # The weights stay loadable if the source had to be ported to a newer library.
        return any(identity.matches_entry(entry, check_source=False) for entry in entries)
    versions = get_versions()  # Format 1 has only the trace, which other versions cannot check.
    return any(record["versions"][name] != versions[name] for name in ("jax", "flax"))

"""Imports a `torch.nn.Module`: through an ONNX export, or else as a host callback."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from jaxrobust.errors import InputError
from jaxrobust.models.importers.base import ImportOptions, Normalisation, require_inference_options
from jaxrobust.models.importers.onnx.network import InputLayout, make_model, remove_final_softmax
from jaxrobust.models.importers.onnx.operators.base import UnsupportedGraphError
from jaxrobust.models.importers.onnx.reader import parse_model, read_onnx_file
from jaxrobust.models.importers.torch_callback import make_callback_model
from jaxrobust.models.importers.torch_runner import ExportError, TorchRunner
from jaxrobust.models.importers.verification import ImportErrors, verify_import
from jaxrobust.models.model import Model

EXPORT_FILE_NAME = "model.onnx"
_NO_NORMALISATION = (0, 1)
# The networks of these packages expect normalised images, so a default would be wrong for them.
_MODEL_PACKAGES = ("timm", "torchvision", "transformers")


def import_torch_module(module: Any, options: ImportOptions) -> Model:
    """Returns the classifier that `module` computes in eval mode. `module` is not modified.

    `module` takes NCHW images, which are in pixel units unless `options` has a normalisation.
    """
    try:
        require_inference_options(options)
        if options.image_shape is None:
            raise InputError("Pass image_shape=(height, width, channels).")
        normalisation = options.normalisation or _get_default_normalisation(module)
        runner = TorchRunner(module, options.image_shape)
        with tempfile.TemporaryDirectory() as directory:
            return convert_module(runner, normalisation, Path(directory))
    except InputError as error:
        raise InputError(
            f"Cannot load the PyTorch module {type(module).__name__}. {error}", error.parameter
        ) from error


def convert_module(runner: TorchRunner, normalisation: Normalisation, directory: Path) -> Model:
    """Returns a model that has been checked against `runner`.

    It leaves `EXPORT_FILE_NAME` in `directory`, unless it falls back to a host callback.
    """
    path = directory / EXPORT_FILE_NAME
    try:
        return export_and_verify(runner, normalisation, path)[0]
    except (ExportError, UnsupportedGraphError) as error:
        path.unlink(missing_ok=True)
        model = make_callback_model(runner, normalisation)
        verify_import(model, runner.compute_reference(model.architecture))
        warnings.warn(
            f"{runner.name} cannot be converted to JAX, so PyTorch will run it on the host's CPU, "
            f"which is slow. {error}",
            stacklevel=2,
        )
        return model


def export_and_verify(
    runner: TorchRunner, normalisation: Normalisation, path: Path
) -> tuple[Model, ImportErrors]:
    """Exports a module to `path`, and returns its import and their differences.

    Raises:
        ExportError: If PyTorch cannot export the module.
        UnsupportedGraphError: If the interpreter cannot run the export.
        InputError: If the import differs from the module.
    """
    runner.export_onnx(path)
    model, has_softmax = read_export(path, runner.image_shape, normalisation)
    return model, verify_import(model, runner.compute_reference(model.architecture), has_softmax)


def read_export(
    path: Path, image_shape: tuple[int, ...], normalisation: Normalisation
) -> tuple[Model, bool]:
    """Returns the model in an export of a `TorchRunner`, and whether a softmax was removed."""
    graph, weights = parse_model(read_onnx_file(path))
    logit_graph = remove_final_softmax(graph)
    layout = InputLayout(1, image_shape, is_channels_first=True)
    return make_model(logit_graph, weights, layout, normalisation), logit_graph is not graph


def _get_default_normalisation(module: Any) -> Normalisation:
    package = type(module).__module__.partition(".")[0]
    if package in _MODEL_PACKAGES:
        raise InputError(
            f"A {package} network does not normalise its input, so pass the mean and std that it "
            "was trained with, in pixel units. Use mean=0 and std=1 for none.",
            parameter="normalisation",
        )
    return _NO_NORMALISATION

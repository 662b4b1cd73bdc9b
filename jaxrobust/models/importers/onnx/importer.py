"""Imports an `.onnx` file, and checks the result against ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers import import_cache
from jaxrobust.models.importers.base import ImportOptions, require_inference_options
from jaxrobust.models.importers.onnx.network import InputLayout, make_model, remove_final_softmax
from jaxrobust.models.importers.onnx.reader import parse_model, read_onnx_file
from jaxrobust.models.importers.verification import Reference, make_probe_images, verify_import
from jaxrobust.models.model import Model

_CHANNEL_COUNTS = (1, 3)  # These identify the channel axis, unless `image_shape` is given.
_MAX_INPUT_SIZE = 2**28  # In elements, for one run of the graph.
_FLOAT32_TYPE = 1


def is_onnx_file(source: object) -> bool:
    """Returns whether `source` is the path of an existing file with the suffix `.onnx`."""
    if not isinstance(source, str | Path):
        return False
    return Path(source).suffix.lower() == ".onnx" and Path(source).expanduser().is_file()


def import_onnx_file(source: str | Path, options: ImportOptions) -> Model:
    """Returns the classifier in an ONNX file. A final softmax is removed."""
    try:
        return _import_file(Path(source).expanduser(), options)
    except InputError as error:
        raise InputError(f"Cannot load {source}. {error}", error.parameter) from error


def _import_file(path: Path, options: ImportOptions) -> Model:
    require_inference_options(options)
    proto = read_onnx_file(path)
    graph, weights = parse_model(proto)
    for kind, names in (("input", graph.inputs), ("output", graph.outputs)):
        if len(names) != 1:
            raise InputError(
                f"A classifier has one {kind}, but it has {len(names)}: "
                f"{format_truncated_list(names)}."
            )
    input_type = next(x.type.tensor_type for x in proto.graph.input if x.name == graph.inputs[0])
    layout = _infer_layout(input_type, options.image_shape)
    if options.normalisation is None:
        raise InputError(
            "An ONNX file does not state the normalisation of its input, so pass mean and std, in "
            "pixel units. Use mean=0 and std=1 if it takes values in [0, 1], or mean=0 and "
            "std=1/255 if it takes values in [0, 255].",
            parameter="normalisation",
        )
    logit_graph = remove_final_softmax(graph)
    model = make_model(logit_graph, weights, layout, options.normalisation)
    entry = import_cache.get_entry_path(model.fingerprint(), graph.digest)
    if not entry.is_dir():
        reference = _run_onnx_runtime(path, model, layout)
        verify_import(model, reference, has_softmax=logit_graph is not graph)
        with import_cache.create_entry(entry):
            pass  # The empty entry records that this model has been checked.
    return model


def _infer_layout(input_type: Any, image_shape: tuple[int, ...] | None) -> InputLayout:
    """Returns the one layout that agrees with the input's declared shape and with `image_shape`."""
    declared = [max(dimension.dim_value, 0) or None for dimension in input_type.shape.dim]
    if len(declared) != 4 or input_type.elem_type != _FLOAT32_TYPE:
        raise InputError(
            f"Its input must be a float32 batch of images with 4 axes, but it has shape {declared} "
            f"and ONNX data type {input_type.elem_type}."
        )
    batch_size, *lengths = declared
    layouts = []
    for is_channels_first, shape in ((True, [*lengths[1:], lengths[0]]), (False, lengths)):
        if image_shape is None:
            is_match = None not in shape and shape[-1] in _CHANNEL_COUNTS
        else:
            is_match = all(a in (None, b) for a, b in zip(shape, image_shape, strict=True))
        if is_match:
            layout: Any = (batch_size or 1, tuple(image_shape or shape), is_channels_first)
            layouts.append(InputLayout(*layout))
    if not layouts and image_shape is not None:
        raise InputError(
            f"Its input has shape {declared}, which as neither NCHW nor NHWC takes images with "
            f"(height, width, channels) = {image_shape}.",
            parameter="size",
        )
    if len(layouts) != 1:
        remedy = "Export it with a fixed image shape"
        if image_shape is None:
            remedy = "Pass image_shape=(height, width, channels)"
        raise InputError(
            f"Its input has shape {declared}, which does not determine the image size and the "
            f"channel axis. {remedy}."
        )
    if np.prod([layouts[0].batch_size, *layouts[0].image_shape], dtype=float) > _MAX_INPUT_SIZE:
        raise InputError(f"Its input of shape {declared} exceeds {_MAX_INPUT_SIZE:,} elements.")
    return layouts[0]


def _run_onnx_runtime(path: Path, model: Model, layout: InputLayout) -> Reference:
    """Returns ONNX Runtime's outputs for `layout.batch_size + 1` images.

    It gets them in reverse order, so a graph that mixes the images of a batch fails the check.
    """
    import onnxruntime

    images, inputs = make_probe_images(model.architecture, 2 * layout.batch_size)
    image_count = layout.batch_size + 1
    if layout.is_channels_first:
        inputs = inputs.transpose(0, 3, 1, 2)
    batches = np.split(np.ascontiguousarray(inputs[::-1]), 2)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised, and need not be logged too.
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        input_name = session.get_inputs()[0].name
        outputs = np.array([session.run(None, {input_name: batch})[0] for batch in batches])
    except Exception as error:  # Its exception types have no common base.
        raise InputError(
            f"ONNX Runtime cannot run it, so the import cannot be checked: {error}"
        ) from error
    return Reference(images[:image_count], outputs.reshape(len(images), -1)[::-1][:image_count])

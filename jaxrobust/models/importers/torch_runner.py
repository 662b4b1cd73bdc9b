"""Runs, differentiates and exports a copy of a `torch.nn.Module`, with NumPy arrays in NHWC."""

import contextlib
import copy
import hashlib
import logging
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrobust.errors import InputError, summarize_error
from jaxrobust.models.importers.verification import Reference, make_cotangents, make_probe_images
from jaxrobust.models.model import Architecture

_OPSET = 20  # The last one in which attention is exported as its elementary operators.
_REFERENCE_BATCH_SIZE = 2  # The export's is 1.


class ExportError(InputError):
    """PyTorch cannot export a module that it can run."""


class TorchRunner:
    """A float32 copy of a classifier, on the CPU and in eval mode.

    Attributes:
        name: The name of the module's class.
        image_shape: The (H, W, C) of its images.
        class_count: The number of its outputs.
    """

    def __init__(self, module: Any, image_shape: tuple[int, ...], is_bgr: bool = False) -> None:
        """Copies `module`, which takes its channels in reverse order if `is_bgr`."""
        import torch

        self.name = type(module).__name__
        self.image_shape = image_shape
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            module = module.module
        try:
            network = copy.deepcopy(module).cpu().float()
        except Exception as error:  # The module may define how it is copied.
            raise InputError(f"It cannot be copied to the CPU: {summarize_error(error)}") from error
        self._module = torch.nn.Sequential(OrderedDict(network=network))
        self._module.eval().requires_grad_(False)
        self._module.register_forward_hook(lambda _, __, output: getattr(output, "logits", output))
        if is_bgr:
            self._module.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
        self.class_count = self._count_classes()

    def compute_outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the (N, classes) outputs for normalised `inputs` of shape (N, H, W, C)."""
        import torch

        with torch.no_grad():
            return self._module(_to_tensor(inputs)).reshape(len(inputs), -1).float().numpy()

    def compute_gradients(self, inputs: np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Returns the gradient of `sum(outputs * cotangents)` with respect to `inputs`."""
        import torch

        with torch.enable_grad():
            tensor = _to_tensor(inputs).requires_grad_()
            outputs = self._module(tensor.clone())  # The module may modify its input in place.
            if not outputs.requires_grad:
                return np.zeros(inputs.shape, np.float32)
            total = (outputs.reshape(cotangents.shape) * torch.tensor(np.array(cotangents))).sum()
            (gradients,) = torch.autograd.grad(total, tensor, materialize_grads=True)
        return gradients.permute(0, 2, 3, 1).numpy()

    def compute_reference(self, architecture: Architecture) -> Reference:
        """Returns the outputs and gradients that an import with `architecture` must reproduce."""
        images, inputs = make_probe_images(architecture, _REFERENCE_BATCH_SIZE)
        outputs = self.compute_outputs(inputs)
        try:
            gradients = self.compute_gradients(inputs, make_cotangents(outputs.shape))
        except RuntimeError as error:
            raise InputError(
                f"PyTorch cannot differentiate it: {summarize_error(error)}"
            ) from error
        return Reference(images, outputs, gradients / np.float32(architecture.std))

    def export_onnx(self, path: Path) -> None:
        """Writes an ONNX file for one NCHW image, and its external data, or raises ExportError."""
        import torch

        example = _to_tensor(np.zeros((1, *self.image_shape), np.float32))
        try:
            with _silence_exporter():
                torch.onnx.export(
                    self._module, (example,), path, opset_version=_OPSET, verbose=False
                )
        except ImportError as error:
            raise make_missing_extra_error("Exporting it", error) from error
        except Exception as error:  # The exporter runs the module's code.
            cause = summarize_error(error.__cause__ or error)
            raise ExportError(f"PyTorch cannot export it: {cause}") from error

    def compute_digest(self) -> bytes:
        """Returns a hash of the module's layers and state. It does not cover the code."""
        import torch

        digest = hashlib.sha256()
        for name, layer in self._module.named_modules():
            digest.update(f"{name} {type(layer).__name__} {layer.extra_repr()}".encode())
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            digest.update(tensor.detach().flatten().view(torch.uint8).numpy().tobytes())
        return digest.digest()

    def _count_classes(self) -> int:
        """Returns the number of classes, or raises InputError if the module is no classifier."""
        import torch

        images = _to_tensor(np.full((_REFERENCE_BATCH_SIZE, *self.image_shape), 0.5, np.float32))
        try:
            with torch.no_grad():
                output = self._module(images)
        except Exception as error:  # This is the module's code.
            raise InputError(
                f"It fails on NCHW images with (height, width, channels) = {self.image_shape}: "
                f"{summarize_error(error)}",
                parameter="size",
            ) from error
        shape = tuple(output.squeeze().shape) if torch.is_tensor(output) else ()
        if len(shape) != 2 or shape[0] != len(images) or not output.is_floating_point():
            raise InputError(
                "It must return one float tensor of shape (images, classes), with at least two "
                f"classes, but it returned {getattr(output, 'shape', type(output).__name__)}."
            )
        return shape[1]


def make_missing_extra_error(action: str, error: ImportError) -> InputError:
    """Returns the error for `action`, which failed to import an optional dependency."""
    return InputError(
        f"{action} needs the torch extra: pip install 'jaxrobust[torch]' "
        f"({summarize_error(error)})."
    )


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppresses the exporter's warnings and its hundreds of log records, about its internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def _to_tensor(images: np.ndarray) -> Any:
    """Returns a new, contiguous NCHW tensor."""
    import torch

    return torch.from_numpy(np.array(np.transpose(images, (0, 3, 1, 2)), np.float32, order="C"))

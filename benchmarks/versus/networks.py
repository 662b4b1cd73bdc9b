"""Our networks in PyTorch, with the same weights: eager, folded and channels-last."""

import jax
import numpy as np
import torch
from torch.nn import functional

from jaxrobust.models import Model


def convert_to_torch(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(images, np.float32)).permute(0, 3, 1, 2)


class TorchNetwork(torch.nn.Module):
    """Takes a folded MNIST network or ResNet, and checks that it gives the same logits."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.device_marker = torch.nn.Parameter(torch.zeros(()))  # The peers read its device.
        architecture, self.dtype = model.architecture, torch.float32
        self.mean, self.std = (
            torch.tensor(x)[:, None, None] for x in (architecture.mean, architecture.std)
        )
        self.layers = _convert_variables(model.variables["params"])
        images = np.random.default_rng(0).random((1, *architecture.image_shape), np.float32)
        expected = np.asarray(model(images))
        np.testing.assert_allclose(
            self(convert_to_torch(images)), expected, atol=1e-3 * abs(expected).max()
        )
        self.eval()

    def move_to(self, device: str, dtype: torch.dtype) -> None:
        """Moves the weights to `device` and converts them. Images stay float32."""
        self.mean = self.mean.to(device)
        self.std = self.std.to(device)
        self.dtype = dtype
        self.layers = jax.tree.map(lambda tensor: tensor.to(device, dtype), self.layers)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = ((images - self.mean) / self.std).to(self.dtype, memory_format=torch.channels_last)
        return self._apply_resnet(x) if "stem" in self.layers else self._apply_mnist(x)

    def _apply_mnist(self, x: torch.Tensor) -> torch.Tensor:
        for index in range(4):
            x = _apply_convolution(x, self.layers[f"Conv_{index}"], 1 + index % 2).relu_()
        x = x.permute(0, 2, 3, 1).flatten(1)
        for index in range(3):
            x = _apply_dense(x.relu() if index else x, self.layers[f"Dense_{index}"])
        return x

    def _apply_resnet(self, x: torch.Tensor) -> torch.Tensor:
        has_imagenet_stem = "stage3_block0" in self.layers
        x = _apply_convolution(x, self.layers["stem"]["Conv_0"], 1 + has_imagenet_stem).relu_()
        x = functional.max_pool2d(x, 3, 2, 1) if has_imagenet_stem else x
        for name in sorted(name for name in self.layers if name.startswith("stage")):
            block = {key: value["Conv_0"] for key, value in self.layers[name].items()}
            stride, depth = 1 + (name[-1] == "0" and name[5] != "0"), 2 + ("ConvNorm_2" in block)
            y = x
            for index in range(depth):
                y = _apply_convolution(
                    y, block[f"ConvNorm_{index}"], stride if index == depth - 2 else 1
                )
                y = y if index == depth - 1 else y.relu_()
            x = (
                y + (_apply_convolution(x, block["shortcut"], stride) if "shortcut" in block else x)
            ).relu_()
        return _apply_dense(x.mean((2, 3)), self.layers["head"])


def _convert_variables(tree):
    if isinstance(tree, dict):
        return {name: _convert_variables(value) for name, value in tree.items()}
    tensor = torch.from_numpy(np.array(tree))
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return tensor


def _apply_convolution(x: torch.Tensor, layer: dict, stride: int) -> torch.Tensor:
    padding = (layer["kernel"].shape[-1] - 1) // 2
    return functional.conv2d(x, layer["kernel"], layer["bias"], stride, padding)


def _apply_dense(x: torch.Tensor, layer: dict) -> torch.Tensor:
    return torch.addmm(layer["bias"], x, layer["kernel"])

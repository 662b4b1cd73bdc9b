"""How PyTorch state dicts name and arrange the variables of the built-in networks.

The layouts are those of torchvision and timm, of locuslab/smoothing and TSS, and of the CIFAR
ResNets in kuangliu/pytorch-cifar and akamaster/pytorch_resnet_cifar10.
"""

import collections
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxrobust.errors import InputError, format_truncated_list
from jaxrobust.models.importers.base import Normalisation
from jaxrobust.models.importers.messages import MODULE_ROUTE
from jaxrobust.models.importers.tensor_files import Tensors
from jaxrobust.models.networks import RESNET_VARIANTS


class ReferenceDataset(NamedTuple):
    """The dataset that a network was designed for.

    Attributes:
        image_size: The height and width in pixels.
        channel_count: The number of channels.
        class_count: The number of classes.
        normalisation: The one in the papers' code, which for ImageNet is also torchvision's.
    """

    image_size: int
    channel_count: int
    class_count: int
    normalisation: Normalisation


MNIST = ReferenceDataset(28, 1, 10, (0.5, 0.5))
CIFAR10 = ReferenceDataset(32, 3, 10, ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)))
IMAGENET = ReferenceDataset(224, 3, 1000, ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))


class Ambiguity(NamedTuple):
    """A property in which published networks with the same tensor shapes differ.

    Attributes:
        unknown_property: What the tensors do not show, for error messages.
        description_by_network: What each built-in network with these tensors does, by its name.
        has_default: Whether the tensors' names identify `StateDictLayout.network_name`.
    """

    unknown_property: str
    description_by_network: Mapping[str, str]
    has_default: bool


class StateDictLayout(NamedTuple):
    """The correspondence between a state dict and a built-in network.

    Attributes:
        network_name: A key of `NETWORKS`.
        prefix: What precedes the name of every tensor of the network, such as "module.".
        dataset: The source of the image size and the usual normalisation.
        input_layer: The name of the first convolution, without `prefix`.
        output_layer: The name of the head, without `prefix`.
        get_layer_name: Returns PyTorch's name of the layer at a Flax module path.
        reorderings: Functions that permute a transposed tensor, by its name without `prefix`.
        has_single_source: Whether only TSS's code saves it, so that its normalisation is known.
        ambiguity: Set if other networks than `network_name` have these tensors.
    """

    network_name: str
    prefix: str
    dataset: ReferenceDataset
    input_layer: str
    output_layer: str
    get_layer_name: Callable[..., str]
    reorderings: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {}
    has_single_source: bool = False
    ambiguity: Ambiguity | None = None


def detect_layout(tensors: Tensors) -> StateDictLayout:
    """Returns the layout of the built-in network that is most similar to a state dict."""
    if prefixes := _list_resnet_prefixes(tensors):
        return _detect_resnet(tensors, prefixes[0])
    if prefixes := _list_mnist_prefixes(tensors):
        return StateDictLayout(
            "mnist",
            prefixes[0],
            MNIST,
            input_layer="0",
            output_layer="13",
            get_layer_name=_get_mnist_layer_name,
            reorderings={"9.weight": _reorder_flattened_features},
            has_single_source=True,
        )
    raise InputError(
        "It contains neither a ResNet with torchvision's names nor TSS's MNIST network, and "
        "tensors do not state a network's strides, activations or connections. Its tensors are "
        f"{format_truncated_list(tensors)}. {MODULE_ROUTE}"
    )


def list_network_prefixes(tensors: Tensors) -> list[str]:
    """Returns the `StateDictLayout.prefix` of each built-in network in a state dict."""
    return _list_resnet_prefixes(tensors) + _list_mnist_prefixes(tensors)


def _list_resnet_prefixes(tensors: Tensors) -> list[str]:
    suffix = "layer1.0.conv1.weight"
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _list_mnist_prefixes(tensors: Tensors) -> list[str]:
    matches = (re.fullmatch(r"(.*\.|)11\.weight", name) for name in tensors)
    # The second dense layer.
    return [match[1] for match in matches if match and tensors[match[0]].shape == (512, 512)]


def _detect_resnet(tensors: Tensors, prefix: str) -> StateDictLayout:
    """Returns the layout of the ResNet at `prefix`.

    A 3×3 stem of 64 channels and shortcuts with no tensors each have several implementations. Only
    the names of kuangliu/pytorch-cifar and akamaster/pytorch_resnet_cifar10 identify one of them.
    """
    shapes = {
        name.removeprefix(prefix): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    name = _find_nearest_resnet(shapes)
    head_name = "linear" if "linear.weight" in shapes else "fc"
    has_small_stem = shapes.get("conv1.weight", ())[2:] == (3, 3)
    is_kuangliu_style = has_small_stem and "layer2.0.shortcut.0.weight" in shapes
    shortcut_name = "shortcut" if is_kuangliu_style else "downsample"
    get_layer_name = functools.partial(_get_resnet_layer_name, head_name, shortcut_name)
    layout = StateDictLayout(name, prefix, CIFAR10, "conv1", head_name, get_layer_name)

    if RESNET_VARIANTS[name].stem.kernel_size == 3:
        if any(f".{shortcut_name}." in tensor_name for tensor_name in shapes):
            return layout
        dataset = CIFAR10._replace(normalisation=IMAGENET.normalisation)  # As akamaster trains.
        layout = layout._replace(network_name=f"{name}_zero_pad", dataset=dataset)
        ambiguity = Ambiguity(
            "how its shortcuts reduce the resolution and add channels",
            {layout.network_name: "takes every second pixel and pads half the zeros on each side"},
            has_default=head_name == "linear",
        )
        return layout._replace(ambiguity=ambiguity)
    if not has_small_stem:
        return layout._replace(dataset=IMAGENET)
    ambiguity = Ambiguity(
        "whether max pooling follows its 3×3 stem of stride 1",
        {f"{name}_cifar": "has none", f"{name}_cifar_max_pool": "keeps torchvision's"},
        has_default=is_kuangliu_style and head_name == "linear",
    )
    return layout._replace(network_name=f"{name}_cifar", ambiguity=ambiguity)


def _find_nearest_resnet(tensor_names: Collection[str]) -> str:
    """Returns the key of `RESNET_VARIANTS` whose blocks best match names that have no prefix."""
    matches = (re.match(r"layer(\d)\.(\d+)\.", name) for name in tensor_names)
    blocks = {match.groups() for match in matches if match}  # The stage and the block index.
    depths = collections.Counter(int(stage) - 1 for stage, _ in blocks)
    has_bottleneck = any(".conv3." in name for name in tensor_names)

    def compute_distance(network_name: str) -> tuple[bool, int]:
        variant = RESNET_VARIANTS[network_name]
        expected_depths = collections.Counter(dict(enumerate(variant.depths)))
        unmatched_blocks = (depths - expected_depths) + (expected_depths - depths)
        return variant.bottleneck != has_bottleneck, unmatched_blocks.total()

    return min(RESNET_VARIANTS, key=compute_distance)


def _get_resnet_layer_name(head_name: str, shortcut_name: str, *module_path: str) -> str:
    if module_path == ("head",):
        return head_name
    is_convolution = module_path[-1] == "Conv_0"
    layer_type = "conv" if is_convolution else "bn"
    if module_path[0] == "stem":
        return f"{layer_type}1"
    block_name, conv_norm_name, _ = module_path
    stage, index = map(int, re.findall(r"\d+", block_name))
    if conv_norm_name == "shortcut":
        layer_name = f"{shortcut_name}.{0 if is_convolution else 1}"
    else:
        layer_name = f"{layer_type}{int(conv_norm_name[-1]) + 1}"
    return f"layer{stage + 1}.{index}.{layer_name}"


def _get_mnist_layer_name(module_name: str) -> str:
    """Returns the index in an `nn.Sequential` with a ReLU after each layer and a Flatten at 8."""
    first_index = 9 if module_name.startswith("Dense") else 0
    return str(first_index + 2 * int(module_name[-1]))


def _reorder_flattened_features(kernel: np.ndarray) -> np.ndarray:
    """Converts a dense kernel's 64 × 7 × 7 inputs from PyTorch's CHW order to HWC."""
    return kernel.reshape(64, 49, -1).swapaxes(0, 1).reshape(kernel.shape)

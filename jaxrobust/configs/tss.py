"""What TSS's rows share (Li, Weber et al., CCS 2021). Their configs are in configs/tss/."""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config

# The paper's certified accuracy in percent, by the name of the row's config.
PUBLISHED: dict[str, float] = {
    "mnist_blur": 90.6,
    "cifar10_blur": 63.6,
    "imagenet_blur": 51.6,
    "mnist_translation": 99.6,
    "cifar10_translation": 80.8,
    "imagenet_translation": 50.0,
    "mnist_brightness": 98.2,
    "cifar10_brightness": 87.0,
    "imagenet_brightness": 70.0,
    "mnist_contrast_brightness": 97.6,
    "cifar10_contrast_brightness": 82.4,
    "imagenet_contrast_brightness": 61.4,
    "mnist_all_four": 90.2,
    "cifar10_all_four": 58.2,
    "imagenet_all_four": 32.8,
    "mnist_rotation": 97.4,
    "cifar10_rotation10": 70.6,
    "cifar10_rotation30": 63.6,
    "imagenet_rotation": 30.4,
    "mnist_scaling": 97.2,
    "cifar10_scaling": 58.8,
    "imagenet_scaling": 26.4,
    "mnist_rotation_brightness": 97.0,
    "cifar10_rotation10_brightness": 70.2,
    "cifar10_rotation30_brightness": 61.4,
    "imagenet_rotation_brightness": 26.8,
    "mnist_scaling_brightness": 96.6,
    "cifar10_scaling_brightness": 54.2,
    "imagenet_scaling_brightness": 23.4,
    "mnist_rotation_brightness_l2": 96.6,
    "cifar10_rotation10_brightness_l2": 64.2,
    "cifar10_rotation30_brightness_l2": 55.2,
    "imagenet_rotation_brightness_l2": 26.6,
    "mnist_scaling_brightness_l2": 96.4,
    "cifar10_scaling_brightness_l2": 51.2,
    "imagenet_scaling_brightness_l2": 22.6,
}


def make_row_config(name: str, threat: dict, smoothing: dict) -> ConfigDict:
    """Returns the config of one row, with the paper's unclipped threat and default training.

    Args:
        name: The row's key in `PUBLISHED`.
        threat: Fields of `config.threat`.
        smoothing: Fields of `config.smoothing`. There is no pixel noise unless it is given.
    """
    config = make_base_config()
    config.published = name
    config.data.holdout = 1000
    config.threat.update(threat, clip=False)
    config.smoothing.update({"pixel": 0.0} | smoothing)
    return config

r"""TSS's CIFAR-10 rows (Li, Weber et al., CCS 2021). `get_NAME_config` is `--config=cifar10_NAME`.

    jaxrobust train --config=cifar10_rotation10 --workdir=runs/rotation10 \
        --config.data.train=cifar10_train.npz --config.data.test=cifar10_test.npz
    jaxrobust certify --workdir=runs/rotation10

Expected result: each function states the certified accuracy on the paper's 500 test images.
`rotation10` uses our network and training, which takes about 80 minutes on one core. The other rows
use the paper's, and have not been run. docs/measurements.md has the interval.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.tss import make_row_config


def _make_config(row: str, threat: dict, smoothing: dict) -> ConfigDict:
    config = make_row_config(f"cifar10_{row}", threat, smoothing)
    config.data.every = 20
    config.model.update(
        name="resnet110", mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010)
    )
    config.train.update(shift=4, flip=True)
    return config


def _make_paper_config(row: str, threat: dict, smoothing: dict) -> ConfigDict:
    """The paper's network and training. Its batch size counts copies, and ours counts images."""
    config = _make_config(row, threat, smoothing)
    config.train.update(
        optimizer="sgd", learning_rate=0.1, weight_decay=1e-4, batch_size=200, epochs=90
    )
    config.train.update(consistency=20.0, entropy=0.0)
    return config


def get_blur_config() -> ConfigDict:
    """Blur up to variance 16. Published: 63.6%."""
    return _make_paper_config("blur", threat={"blur": 16}, smoothing={"blur": 5})


def get_translation_config() -> ConfigDict:
    """Translation by 20 px. Published: 80.8%."""
    return _make_paper_config(
        "translation", threat={"translation": 20}, smoothing={"translation": 15}
    )


def get_brightness_config() -> ConfigDict:
    """Brightness by ±40%. Published: 87.0%."""
    config = _make_paper_config(
        "brightness", threat={"brightness": 0.4}, smoothing={"brightness": 0.3}
    )
    config.certify.max_draws = 10_000
    return config


def get_contrast_brightness_config() -> ConfigDict:
    """Contrast by ±40% and brightness by ±40%. Published: 82.4%."""
    return _make_paper_config(
        "contrast_brightness",
        threat={"contrast": 0.4, "brightness": 0.4},
        smoothing={"contrast": 0.4, "brightness": 0.4},
    )


def get_all_four_config() -> ConfigDict:
    """Blur up to variance 1, translation by 5 px, contrast by ±10% and brightness by ±10%.

    Published: 58.2%.
    """
    # The paper does not record its smoothing, so these scales are a guess.
    config = _make_paper_config(
        "all_four",
        threat={"blur": 1, "translation": 5, "contrast": 0.1, "brightness": 0.1},
        smoothing={"blur": 1, "translation": 10, "contrast": 0.3, "brightness": 0.3},
    )
    return config


def get_rotation10_config() -> ConfigDict:
    """Rotation by ±10°. Published: 70.6%. Measured: 73.8%."""
    config = _make_config(
        "rotation10", threat={"rotation": 10}, smoothing={"pixel": 0.05, "disc": True}
    )
    config.model.name = "resnet7"
    config.train.update(epochs=24, shift=3, learning_rate=0.003, consistency=3.0, entropy=0.25)
    return config


def get_rotation30_config() -> ConfigDict:
    """Rotation by ±30°. Published: 63.6%."""
    return _make_paper_config(
        "rotation30", threat={"rotation": 30}, smoothing={"pixel": 0.05, "disc": True}
    )


def get_scaling_config() -> ConfigDict:
    """Scaling by ±30%. Published: 58.8%."""
    return _make_paper_config("scaling", threat={"scaling": 0.3}, smoothing={"pixel": 0.12})


def get_rotation10_brightness_config() -> ConfigDict:
    """Rotation by ±10° and brightness by ±10%. Published: 70.2%."""
    return _make_paper_config(
        "rotation10_brightness",
        threat={"rotation": 10, "brightness": 0.1},
        smoothing={"pixel": 0.05, "brightness": 0.2, "disc": True},
    )


def get_rotation30_brightness_config() -> ConfigDict:
    """Rotation by ±30° and brightness by ±20%. Published: 61.4%."""
    return _make_paper_config(
        "rotation30_brightness",
        threat={"rotation": 30, "brightness": 0.2},
        smoothing={"pixel": 0.05, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_config() -> ConfigDict:
    """Scaling by ±30% and brightness by ±30%. Published: 54.2%."""
    return _make_paper_config(
        "scaling_brightness",
        threat={"scaling": 0.3, "brightness": 0.3},
        smoothing={"pixel": 0.12, "brightness": 0.3},
    )


def get_rotation10_brightness_l2_config() -> ConfigDict:
    """Rotation by ±10°, brightness by ±10% and ℓ₂ norm 0.05. Published: 64.2%."""
    return _make_paper_config(
        "rotation10_brightness_l2",
        threat={"rotation": 10, "brightness": 0.1, "l2": 0.05},
        smoothing={"pixel": 0.05, "brightness": 0.2, "disc": True},
    )


def get_rotation30_brightness_l2_config() -> ConfigDict:
    """Rotation by ±30°, brightness by ±20% and ℓ₂ norm 0.05. Published: 55.2%."""
    return _make_paper_config(
        "rotation30_brightness_l2",
        threat={"rotation": 30, "brightness": 0.2, "l2": 0.05},
        smoothing={"pixel": 0.05, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_l2_config() -> ConfigDict:
    """Scaling by ±30%, brightness by ±30% and ℓ₂ norm 0.05. Published: 51.2%."""
    return _make_paper_config(
        "scaling_brightness_l2",
        threat={"scaling": 0.3, "brightness": 0.3, "l2": 0.05},
        smoothing={"pixel": 0.12, "brightness": 0.3},
    )


def get_rotation10_paper_config() -> ConfigDict:
    """Rotation by ±10°. Published: 70.6%."""
    return _make_paper_config(
        "rotation10", threat={"rotation": 10}, smoothing={"pixel": 0.05, "disc": True}
    )


def get_variance_study_config() -> ConfigDict:
    """`contrast_brightness` at five multiples of its smoothing scales."""
    config = get_contrast_brightness_config()
    config.study.noise = (0.5, 0.75, 1, 1.25, 1.5)
    return config


def get_radius_study_config() -> ConfigDict:
    """`rotation10` certified at up to twice the range that it was trained on."""
    config = get_rotation10_config()
    config.study.threat = (1, 1.2, 1.5, 2)
    return config


def get_plain_config() -> ConfigDict:
    """The undefended baseline of the corruption benchmark, trained like `all_four`."""
    config = get_all_four_config()
    config.defense = "none"
    config.train.update(copies=1, consistency=0.0, entropy=0.0)
    return config


def get_augmix_config() -> ConfigDict:
    """The AugMix baseline of the corruption benchmark."""
    config = get_plain_config()
    config.train.update(augmix=12.0, copies=3)
    return config

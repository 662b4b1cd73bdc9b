r"""TSS's MNIST rows (Li, Weber et al., CCS 2021). `get_NAME_config` is `--config=mnist_NAME`.

    jaxrobust train --config=mnist_rotation --workdir=runs/rotation \
        --config.data.train=mnist_train.npz --config.data.test=mnist_test.npz
    jaxrobust certify --workdir=runs/rotation

Expected result: each function states the certified accuracy on the paper's 500 test images. The
plain names use our network, training and noise, and train in 3 to 40 minutes on one core. The
`_paper` names use the paper's, and have not been run. docs/measurements.md has the intervals.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.tss import make_row_config


def _make_config(row: str, threat: dict, smoothing: dict) -> ConfigDict:
    config = make_row_config(f"mnist_{row}", threat, smoothing)
    config.data.update(every=20, grey=True)
    return config


def _make_paper_config(row: str, threat: dict, smoothing: dict) -> ConfigDict:
    """The paper's network and training. Its batch size counts copies, and ours counts images."""
    config = _make_config(row, threat, smoothing)
    config.train.update(
        optimizer="sgd", learning_rate=0.1, weight_decay=1e-4, batch_size=200, epochs=20
    )
    config.train.update(consistency=20.0, entropy=0.0)
    return config


def get_blur_config() -> ConfigDict:
    """Blur up to variance 36. Published: 90.6%. Measured: 90.6%."""
    config = _make_config("blur", threat={"blur": 36}, smoothing={"blur": 10})
    config.model.name = "resnet7_slim"
    config.train.update(
        learning_rate=0.005,
        copies=1,
        consistency=0.0,
        entropy=0.0,
        epochs=12,
        blur="uniform:46",
        batch_size=64,
    )
    return config


def get_translation_config() -> ConfigDict:
    """Translation by 8 px. Published: 99.6%. Measured: 99.6%."""
    config = _make_config("translation", threat={"translation": 8}, smoothing={"translation": 30})
    config.model.name = "resnet7_wrap"
    config.train.update(
        learning_rate=0.005,
        copies=1,
        consistency=0.0,
        entropy=0.0,
        epochs=32,
        batch_size=64,
        turn=12.0,
        zoom=0.12,
    )
    return config


def get_brightness_config() -> ConfigDict:
    """Brightness by ±50%. Published: 98.2%. Measured: 99.4%."""
    config = _make_config("brightness", threat={"brightness": 0.5}, smoothing={"brightness": 0.6})
    config.model.name = "resnet7_slim"
    config.train.update(learning_rate=0.005, shift=1, epochs=2)
    return config


def get_contrast_brightness_config() -> ConfigDict:
    """Contrast by ±50% and brightness by ±50%. Published: 97.6%. Measured: 99.2%."""
    config = _make_config(
        "contrast_brightness",
        threat={"contrast": 0.5, "brightness": 0.5},
        smoothing={"contrast": 0.6, "brightness": 0.6},
    )
    config.model.name = "resnet7_slim"
    config.train.update(learning_rate=0.005, shift=1, epochs=3)
    return config


def get_all_four_config() -> ConfigDict:
    """Blur up to variance 1, translation by 5 px, contrast by ±10% and brightness by ±10%.

    Published: 90.2%. Measured: 97.0%.
    """
    config = _make_config(
        "all_four",
        threat={"blur": 1, "translation": 5, "contrast": 0.1, "brightness": 0.1},
        smoothing={"blur": 2, "translation": 10, "contrast": 0.3, "brightness": 0.3},
    )
    config.model.name = "resnet7_wrap"
    config.train.update(learning_rate=0.005, epochs=2)
    return config


def get_rotation_config() -> ConfigDict:
    """Rotation by ±50°. Published: 97.4%. Measured: 97.4%."""
    config = _make_config(
        "rotation", threat={"rotation": 50}, smoothing={"pixel": 0.25, "disc": True}
    )
    config.model.name = "resnet7_slim"
    config.train.update(learning_rate=0.005, shift=1, epochs=6)
    return config


def get_scaling_config() -> ConfigDict:
    """Scaling by ±30%. Published: 97.2%. Measured: 98.0%."""
    config = _make_config("scaling", threat={"scaling": 0.3}, smoothing={"pixel": 0.2})
    config.model.name = "resnet7_slim"
    config.train.update(learning_rate=0.005, shift=1, epochs=4)
    return config


def get_rotation_brightness_config() -> ConfigDict:
    """Rotation by ±50° and brightness by ±20%. Published: 97.0%. Measured: 98.0%."""
    config = _make_config(
        "rotation_brightness",
        threat={"rotation": 50, "brightness": 0.2},
        smoothing={"pixel": 0.15, "brightness": 2.0, "disc": True},
    )
    config.model.name = "resnet7_level_disc"
    config.train.update(learning_rate=0.005, shift=1, epochs=14)
    return config


def get_scaling_brightness_config() -> ConfigDict:
    """Scaling by ±50% and brightness by ±50%. Published: 96.6%. Measured: 97.8%."""
    config = _make_config(
        "scaling_brightness",
        threat={"scaling": 0.5, "brightness": 0.5},
        smoothing={"pixel": 0.12, "brightness": 5.0},
    )
    config.model.name = "resnet7_level"
    config.train.update(learning_rate=0.005, shift=1, epochs=22)
    return config


def get_rotation_brightness_l2_config() -> ConfigDict:
    """Rotation by ±50°, brightness by ±20% and ℓ₂ norm 0.05. Published: 96.6%. Measured: 97.8%."""
    config = get_rotation_brightness_config()
    config.published = "mnist_rotation_brightness_l2"
    config.threat.l2 = 0.05
    return config


def get_scaling_brightness_l2_config() -> ConfigDict:
    """Scaling by ±50%, brightness by ±50% and ℓ₂ norm 0.05. Published: 96.4%. Measured: 97.2%."""
    config = get_scaling_brightness_config()
    config.published = "mnist_scaling_brightness_l2"
    config.threat.l2 = 0.05
    return config


def get_blur_paper_config() -> ConfigDict:
    """Blur up to variance 36. Published: 90.6%."""
    return _make_paper_config("blur", threat={"blur": 36}, smoothing={"blur": 10})


def get_translation_paper_config() -> ConfigDict:
    """Translation by 8 px. Published: 99.6%."""
    return _make_paper_config(
        "translation", threat={"translation": 8}, smoothing={"translation": 10}
    )


def get_brightness_paper_config() -> ConfigDict:
    """Brightness by ±50%. Published: 98.2%."""
    config = _make_paper_config(
        "brightness", threat={"brightness": 0.5}, smoothing={"brightness": 0.6}
    )
    config.certify.max_draws = 10_000
    return config


def get_contrast_brightness_paper_config() -> ConfigDict:
    """Contrast by ±50% and brightness by ±50%. Published: 97.6%."""
    return _make_paper_config(
        "contrast_brightness",
        threat={"contrast": 0.5, "brightness": 0.5},
        smoothing={"contrast": 0.6, "brightness": 0.6},
    )


def get_all_four_paper_config() -> ConfigDict:
    """Blur up to variance 1, translation by 5 px, contrast by ±10% and brightness by ±10%.

    Published: 90.2%.
    """
    # The paper does not record its smoothing, so these scales are a guess.
    config = _make_paper_config(
        "all_four",
        threat={"blur": 1, "translation": 5, "contrast": 0.1, "brightness": 0.1},
        smoothing={"blur": 10, "translation": 10, "contrast": 0.3, "brightness": 0.3},
    )
    return config


def get_rotation_paper_config() -> ConfigDict:
    """Rotation by ±50°. Published: 97.4%."""
    return _make_paper_config(
        "rotation", threat={"rotation": 50}, smoothing={"pixel": 0.12, "disc": True}
    )


def get_scaling_paper_config() -> ConfigDict:
    """Scaling by ±30%. Published: 97.2%."""
    return _make_paper_config("scaling", threat={"scaling": 0.3}, smoothing={"pixel": 0.12})


def get_rotation_brightness_paper_config() -> ConfigDict:
    """Rotation by ±50° and brightness by ±20%. Published: 97.0%."""
    return _make_paper_config(
        "rotation_brightness",
        threat={"rotation": 50, "brightness": 0.2},
        smoothing={"pixel": 0.12, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_paper_config() -> ConfigDict:
    """Scaling by ±50% and brightness by ±50%. Published: 96.6%."""
    return _make_paper_config(
        "scaling_brightness",
        threat={"scaling": 0.5, "brightness": 0.5},
        smoothing={"pixel": 0.12, "brightness": 0.5},
    )


def get_rotation_brightness_l2_paper_config() -> ConfigDict:
    """Rotation by ±50°, brightness by ±20% and ℓ₂ norm 0.05. Published: 96.6%."""
    return _make_paper_config(
        "rotation_brightness_l2",
        threat={"rotation": 50, "brightness": 0.2, "l2": 0.05},
        smoothing={"pixel": 0.12, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_l2_paper_config() -> ConfigDict:
    """Scaling by ±50%, brightness by ±50% and ℓ₂ norm 0.05. Published: 96.4%."""
    return _make_paper_config(
        "scaling_brightness_l2",
        threat={"scaling": 0.5, "brightness": 0.5, "l2": 0.05},
        smoothing={"pixel": 0.12, "brightness": 0.5},
    )


def get_variance_study_config() -> ConfigDict:
    """`contrast_brightness` at five multiples of its smoothing scales."""
    config = get_contrast_brightness_config()
    config.study.noise = (0.5, 0.75, 1, 1.25, 1.5)
    return config


def get_radius_study_config() -> ConfigDict:
    """`rotation` certified at up to twice the range that it was trained on."""
    config = get_rotation_config()
    config.study.threat = (1, 1.2, 1.5, 2)
    return config

r"""TSS's ImageNet rows (Li, Weber et al., CCS 2021). `get_NAME_config` is `--config=imagenet_NAME`.

    jaxrobust train --config=imagenet_rotation --workdir=runs/rotation \
        --config.data.train=imagenet/train --config.data.test=imagenet/val
    jaxrobust certify --workdir=runs/rotation

Expected result: each function states the certified accuracy that the paper publishes for its 500
test images. All rows fine-tune a ResNet-50 with the paper's settings, and none has been run.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.tss import make_row_config


def _make_paper_config(row: str, threat: dict, smoothing: dict) -> ConfigDict:
    """The paper's network and training. Its batch size counts copies, and ours counts images."""
    config = make_row_config(f"imagenet_{row}", threat, smoothing)
    config.data.update(every=100, size=224)
    config.model.update(
        name="resnet50", classes=1000, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    )
    config.train.update(start="timm/resnet50.tv_in1k", flip=True)
    config.train.update(
        optimizer="sgd", learning_rate=1e-3, weight_decay=1e-4, batch_size=40, epochs=3
    )
    config.train.update(consistency=20.0, entropy=0.0)
    return config


def get_blur_config() -> ConfigDict:
    """Blur up to variance 36. Published: 51.6%."""
    config = _make_paper_config("blur", threat={"blur": 36}, smoothing={"blur": 10})
    config.certify.max_draws = 10_000
    return config


def get_translation_config() -> ConfigDict:
    """Translation by 100 px. Published: 50.0%."""
    config = _make_paper_config(
        "translation", threat={"translation": 100}, smoothing={"translation": 30}
    )
    config.certify.max_draws = 50_000
    return config


def get_brightness_config() -> ConfigDict:
    """Brightness by ±40%. Published: 70.0%."""
    config = _make_paper_config(
        "brightness", threat={"brightness": 0.4}, smoothing={"brightness": 0.4}
    )
    config.certify.max_draws = 10_000
    return config


def get_contrast_brightness_config() -> ConfigDict:
    """Contrast by ±40% and brightness by ±40%. Published: 61.4%."""
    return _make_paper_config(
        "contrast_brightness",
        threat={"contrast": 0.4, "brightness": 0.4},
        smoothing={"contrast": 0.4, "brightness": 0.4},
    )


def get_all_four_config() -> ConfigDict:
    """Blur up to variance 10, translation by 10 px, contrast by ±20% and brightness by ±20%.

    Published: 32.8%.
    """
    # The paper does not record its smoothing, so these scales are a guess.
    config = _make_paper_config(
        "all_four",
        threat={"blur": 10, "translation": 10, "contrast": 0.2, "brightness": 0.2},
        smoothing={"blur": 5, "translation": 20, "contrast": 0.4, "brightness": 0.4},
    )
    return config


def get_rotation_config() -> ConfigDict:
    """Rotation by ±30°. Published: 30.4%."""
    return _make_paper_config(
        "rotation", threat={"rotation": 30}, smoothing={"pixel": 0.5, "disc": True}
    )


def get_scaling_config() -> ConfigDict:
    """Scaling by ±30%. Published: 26.4%."""
    return _make_paper_config("scaling", threat={"scaling": 0.3}, smoothing={"pixel": 0.5})


def get_rotation_brightness_config() -> ConfigDict:
    """Rotation by ±30° and brightness by ±20%. Published: 26.8%."""
    return _make_paper_config(
        "rotation_brightness",
        threat={"rotation": 30, "brightness": 0.2},
        smoothing={"pixel": 0.5, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_config() -> ConfigDict:
    """Scaling by ±30% and brightness by ±30%. Published: 23.4%."""
    return _make_paper_config(
        "scaling_brightness",
        threat={"scaling": 0.3, "brightness": 0.3},
        smoothing={"pixel": 0.5, "brightness": 0.3},
    )


def get_rotation_brightness_l2_config() -> ConfigDict:
    """Rotation by ±30°, brightness by ±20% and ℓ₂ norm 0.05. Published: 26.6%."""
    return _make_paper_config(
        "rotation_brightness_l2",
        threat={"rotation": 30, "brightness": 0.2, "l2": 0.05},
        smoothing={"pixel": 0.5, "brightness": 0.2, "disc": True},
    )


def get_scaling_brightness_l2_config() -> ConfigDict:
    """Scaling by ±30%, brightness by ±30% and ℓ₂ norm 0.05. Published: 22.6%."""
    return _make_paper_config(
        "scaling_brightness_l2",
        threat={"scaling": 0.3, "brightness": 0.3, "l2": 0.05},
        smoothing={"pixel": 0.5, "brightness": 0.3},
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

r"""Fine-tunes a pretrained ResNet-50 on photographs in one directory for each class.

`get_config` is `--config=photos`, and `get_NAME_config` is `--config=photos_NAME`.

    jaxrobust train --config=photos_rotation --workdir=runs/rotation \
        --config.data.train=photos/train --config.data.test=photos/test
    jaxrobust certify --workdir=runs/rotation

Expected result: a certified accuracy with its interval, which depends on the photographs.
docs/photos.md is the guide.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config


def get_config() -> ConfigDict:
    """No defense."""
    config = make_base_config()
    config.defense = "none"
    config.data.update(size=224, holdout=0.1)
    config.model.name = ""  # The network is that of `train.start`.
    config.train.update(start="timm/resnet50.tv_in1k", epochs=10, learning_rate=1e-4, flip=True)
    config.train.update(copies=1, consistency=0.0, entropy=0.0)
    return config


def get_barrage_config() -> ConfigDict:
    """Defended by the barrage, and attacked at L∞ 8/255."""
    config = get_config()
    config.defense = "barrage"
    config.threat.linf = "8/255"
    return config


def get_rotation_config() -> ConfigDict:
    """Smoothed, and certified against rotation by ±30°."""
    config = get_config()
    config.defense = "smoothing"
    config.threat.rotation = 30
    config.smoothing.update(pixel=0.5, disc=True)
    config.train.update(copies=2, consistency=5.0)
    return config

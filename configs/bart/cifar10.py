r"""BaRT's experiments (Raff et al., CVPR 2019) at CIFAR-10's scale: a ResNet-20 at L∞ 8/255.

`get_NAME_config` is `--config=cifar10_NAME`.

    jaxrobust train --config=cifar10_barrage --workdir=runs/barrage \
        --config.data.train=cifar10_train.npz --config.data.test=cifar10_test.npz
    jaxrobust evaluate --workdir=runs/barrage
    jaxrobust attack --config=cifar10_table1 --workdir=runs/table1 \
        --config.model.run=runs/barrage --config.data.test=cifar10_test.npz \
        --config.attack.gradient=exact

Expected result: training takes about 70 minutes on one core. At k = 5, one sample is correct on
about 67% of clean images and 8% of attacked ones. docs/measurements.md has the intervals.
"""

from ml_collections import ConfigDict

from jaxrobust.configs.base import make_base_config

_ALL_K = tuple(range(11))
_ALL_BUDGETS = "2/255,4/255,8/255,16/255,32/255"


def get_barrage_config() -> ConfigDict:
    """Training with k from 0 to 5, and evaluation with k from 0 to 10."""
    config = make_base_config()
    config.defense = "barrage"
    config.data.holdout = 1000
    config.model.name = "resnet20"
    config.train.update(epochs=8, batch_size=64, learning_rate=0.01, shift=4, flip=True)
    config.train.update(copies=1, consistency=0.0, entropy=0.0)
    config.evaluate.update(k=_ALL_K, samples=(1, 3, 10))
    return config


def _make_attack_config() -> ConfigDict:
    """The paper's attack. Its BPDA overstates robustness, so exact gradients run too."""
    config = get_barrage_config()
    config.threat.linf = "8/255"
    config.attack.update(names="pgd", gradient="bpda,exact", samples=1)
    return config


def get_adversarial_config() -> ConfigDict:
    """The baseline: no defense, trained on 10 steps of PGD."""
    config = get_barrage_config()
    config.threat.linf = "8/255"
    config.defense = "none"
    config.train.attack = "pgd"
    return config


def get_advrt_config() -> ConfigDict:
    """AdvRT (Sitawarin et al., ICML 2022). Set `train.start` to a `barrage` run."""
    config = get_barrage_config()
    config.threat.linf = "8/255"
    config.train.update(
        attack="pgd",
        copies=4,
        ensemble=True,
        k=8,
        optimizer="sgd_cosine",
        learning_rate=0.05,
        weight_decay=0.0005,
        epochs=50,
        batch_size=128,
    )
    config.attack.k = 8
    return config


def get_table1_config() -> ConfigDict:
    """Table 1: accuracy under attack at k = 5 and k = 10."""
    config = _make_attack_config()
    config.attack.k = (5, 10)
    return config


def get_transforms_config() -> ConfigDict:
    """Each transform alone, at L∞ 16/255."""
    config = _make_attack_config()
    config.attack.alone = "all"
    config.threat.linf = "16/255"
    return config


def get_figure2_config() -> ConfigDict:
    """Figure 2: accuracy against the budget, with 10 and 40 samples for each gradient."""
    config = _make_attack_config()
    config.threat.linf = _ALL_BUDGETS
    config.attack.eot_samples = (10, 40)
    return config


def get_figure3_config() -> ConfigDict:
    """Figure 3: accuracy against k."""
    config = _make_attack_config()
    config.attack.k = _ALL_K
    return config


def get_figure4_config() -> ConfigDict:
    """Figure 4: the success of targeted FGSM and PGD against k."""
    config = _make_attack_config()
    config.attack.update(names="fgsm,pgd", k=_ALL_K, targeted=True)
    return config


def get_figure5_config() -> ConfigDict:
    """Figure 5: PGD and the medoid attack against the budget."""
    config = _make_attack_config()
    config.attack.update(names="pgd,mot", eot_samples=40)
    config.threat.linf = _ALL_BUDGETS
    return config


def get_ensembles_config() -> ConfigDict:
    """Accuracy under attack of ensembles of 1, 3 and 10 samples."""
    config = _make_attack_config()
    config.attack.update(names="pgd,annealed_linear", samples=(1, 3, 10))
    return config


def get_long_config() -> ConfigDict:
    """Accuracy against the number of PGD steps."""
    config = _make_attack_config()
    config.attack.steps = (40, 120, 280, 520)
    return config

"""Every config field with its default. docs/command.md describes the fields."""

from ml_collections import ConfigDict, FieldReference


def make_base_config() -> ConfigDict:
    """Returns the defaults, which suit MNIST and name no threat and no data.

    The config is locked, so a mistyped field raises an error. "" and 0 mean "not set".
    """
    fields = {
        "seed": 0,
        "published": "",
        "data": {
            "train": "",
            "test": "",
            "train_split": "train",
            "test_split": "test",
            "size": 0,
            "grey": False,
            "classes": "",
            "crop_fraction": 0.0,
            "interpolation": "",
            "holdout": _make_untyped_field(0),
            "first": 0,
            "every": 1,
            "limit": 0,
        },
        "model": {
            "name": "mnist",
            "classes": 0,
            "mean": _make_untyped_field(0.5),
            "std": _make_untyped_field(0.5),
            "dtype": "float32",
            "run": "",
            "denoiser": "",
        },
        "weights": {"mean": _make_untyped_field(""), "std": _make_untyped_field(""), "key": ""},
        "threat": {
            "rotation": _make_untyped_field(0),
            "scaling": _make_untyped_field(0),
            "brightness": _make_untyped_field(0),
            "contrast": _make_untyped_field(0),
            "translation": _make_untyped_field(0),
            "blur": _make_untyped_field(0),
            "l2": _make_untyped_field(0),
            "linf": _make_untyped_field(0),
            "padding": "",
            "saturating_brightness": _make_untyped_field(0),
            "clip": True,
        },
        "defense": "smoothing",
        "barrage": {"without": "", "backend": "device", "scale_filters": True},
        "smoothing": {
            "pixel": 0.12,
            "disc": False,
            "brightness": _make_untyped_field(0.0),
            "contrast": _make_untyped_field(0.0),
            "translation": _make_untyped_field(0.0),
            "blur": _make_untyped_field(0.0),
        },
        "train": {
            "start": "",
            "k": _make_untyped_field((0, 5)),
            "epochs": 30,
            "batch_size": 32,
            "optimizer": "adamw",
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "copies": 2,
            "consistency": 5.0,
            "entropy": 0.5,
            "ensemble": False,
            "attack": "",
            "attack_steps": 10,
            "margin": 1.1,
            "blur": _make_untyped_field(0),
            "shift": 0,
            "turn": 0.0,
            "zoom": 0.0,
            "augmix": 0.0,
            "flip": False,
            "crop": True,
            "checkpoint_seconds": 30.0,
        },
        "surrogate": {
            "transforms": "",
            "widths": _make_untyped_field((16, 22, 32, 45, 64)),
            "residual": True,
        },
        "evaluate": {
            "k": _make_untyped_field((0, 5)),
            "samples": _make_untyped_field((1, 10)),
            "chunk_size": 0,
        },
        "attack": {
            "names": "",
            "k": _make_untyped_field(5),
            "alone": "",
            "gradient": "exact",
            "surrogates": "",
            "steps": _make_untyped_field(0),
            "eot_samples": _make_untyped_field(0),
            "attempts": 0,
            "restarts": 1,
            "targeted": False,
            "samples": _make_untyped_field(0),
            "rule": "",
            "repeats": 0,
            "checks": True,
            "chunk_size": 0,
        },
        "certify": {"alpha": 0.001, "method": "", "max_draws": 0, "chunk_size": 0},
        "anchors": {"count": 0, "parts": 0, "batch": 0},
        "corruptions": {"folder": "", "names": "", "severity": 5, "samples": 0},
        "study": {"noise": _make_untyped_field(1), "threat": _make_untyped_field(1)},
    }
    return ConfigDict(fields).lock()


def _make_untyped_field(default: float | str | tuple[int, ...]) -> FieldReference:
    """Returns a field that accepts a number, a tuple or text."""
    return FieldReference(default, field_type=object)

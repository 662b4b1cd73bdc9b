"""Translates the library's parameter names into the command's flags, for error messages."""

from jaxrobust.errors import InputError

# By `InputError.parameter`, the text that follows "On the command line, use".
FLAG_HINTS = {
    # Data and models.
    "class_names": "--config.data.classes=FILE",
    "size": "--config.data.size, such as --config.data.size=224",
    "split": "--config.data.test_split or --config.data.train_split",
    "normalisation": "--config.weights.mean='(R,G,B)' and --config.weights.std='(R,G,B)'",
    "network": "--config.model.name=FILE.py:NAME",
    "network_variant": "--config.model.name=NAME",
    "state_dict_key": "--config.weights.key=KEY",
    "denoiser": "--config.model.denoiser",
    "sigma": "--config.smoothing.pixel",
    # Threats, defenses, attacks and certification.
    "threat": "--config.threat.FIELD=VALUE",
    "clip": "--config.threat.clip=False",
    "defense": "--config.defense",
    "surrogates": (
        "--config.attack.surrogates=DIR after `jaxrobust train --config=surrogates --workdir=DIR "
        "--config.data.train=FILE.npz` with this run's --config.barrage.without and "
        "--config.barrage.scale_filters (and --config.surrogate.transforms=combo for that mode)"
    ),
    "attacks": "--config.attack.names",
    "restarts": "--config.attack.restarts",
    "targets": "--config.attack.targeted",
    "max_draws": "--config.certify.max_draws",
    # Training.
    "batch_size": "--config.train.batch_size",
    "learning_rate": "--config.train.learning_rate and another --workdir",
    "weight_decay": "--config.train.weight_decay=0",
    "pretrained": "--config.train.start",
    "target": "--config.train.start",
    # Run directories and hosts.
    "workdir": (
        "--workdir; to score a trained model in a new one, also pass --config and name the "
        "trained run in --config.model.run"
    ),
    "coordinator": "--coordinator=HOST:PORT, --processes=N and --process=I",
}


def format_error(error: InputError) -> str:
    """Returns the message of `error`, followed by the flags for its parameter if there are any."""
    if error.parameter in FLAG_HINTS:
        return f"{error} On the command line, use {FLAG_HINTS[error.parameter]}."
    return str(error)

"""Loads the trained models that ship in the package. `benchmarks/bundle.py` writes their files."""

import json
from pathlib import Path

import flax.traverse_util
import safetensors.numpy

from jaxrobust.errors import InputError
from jaxrobust.models.importers.base import ImportOptions
from jaxrobust.models.model import Architecture, Model

# NAME.safetensors holds the Flax variables. NAME.json holds the architecture, the commands that
# trained and scored the model, and the result.
BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"


def list_bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED_DIRECTORY.glob("*.json"))


def is_bundled_name(source: object) -> bool:
    """Returns whether `source` names a bundled model, and is not the path of a training run."""
    if not isinstance(source, str) or source not in list_bundled_names():
        return False
    return not Path(source, "train.json").exists()


def import_bundled_model(name: str, options: ImportOptions) -> Model:
    """Returns the bundled model `name`."""
    if options.normalisation or options.state_dict_key is not None:
        raise InputError(f"The bundled model {name} takes no mean, std or state_dict_key.")
    description = json.loads((BUNDLED_DIRECTORY / f"{name}.json").read_bytes())
    tensors = safetensors.numpy.load_file(BUNDLED_DIRECTORY / f"{name}.safetensors")
    variables = flax.traverse_util.unflatten_dict(tensors, sep="/")
    return Model(Architecture(**description["architecture"]), variables)

"""The package's import structure, and the public names of earlier releases."""

import ast
import graphlib
import inspect
import json
import pkgutil
import subprocess
import sys

import pytest

import jaxrobust
from tests.helpers import FIXTURES, ROOT

# A module may import from its own subpackage and from the layers before its own.
LAYERS = [
    {"_version", "errors", "interfaces", "plugins", "restricted_pickle", "tables", "validation"},
    {"runtime"},
    {"ops"},
    {"transforms"},
    {"threats"},
    {"defenses", "sampling"},
    {"attacks", "certification", "data", "models"},
    {"runs"},
    {"reporting", "training"},
    {"configs"},
    {"experiments"},
    {"cli"},
    {"__main__"},
]
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer}
CONFIG_AWARE_SUBPACKAGES = {"configs", "experiments", "cli"}

MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jaxrobust").rglob("*.py")
}
del MODULE_PATHS["jaxrobust"]  # Its imports are lazy.

# The names in the API reference of release 0.2.0, with the parameters of those that are callable.
RELEASED_API = json.loads((FIXTURES / "api_0_2_0.json").read_text())


def list_imported_modules(path):
    """Returns the package's modules that `path` imports, within functions too."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import."
            assert node.module != "jaxrobust" or all(x.name in LAYER_INDICES for x in node.names)
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            modules.update(name if name in MODULE_PATHS else node.module for name in names)
    return modules & MODULE_PATHS.keys()


@pytest.fixture(scope="module")
def import_graph():
    return {module: list_imported_modules(path) for module, path in MODULE_PATHS.items()}


def test_modules_import_no_higher_layer(import_graph):
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in imports
        if LAYER_INDICES[imported.split(".")[1]] > LAYER_INDICES[module.split(".")[1]]
    ]
    assert not violations


def test_modules_have_no_import_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())
    assert len(order) == len(MODULE_PATHS)


def test_subpackages_have_no_import_cycle(import_graph):
    graph = {}
    for module, imports in import_graph.items():
        subpackage = module.split(".")[1]
        graph.setdefault(subpackage, set()).update(x.split(".")[1] for x in imports)
        graph[subpackage].discard(subpackage)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == LAYER_INDICES.keys()


def test_lower_layers_mention_no_flag_or_config_dict():
    violations = [
        f"{module} mentions {text}"
        for module, path in MODULE_PATHS.items()
        for text in ("--config", "--workdir", "ConfigDict", "ml_collections")
        if module.split(".")[1] not in CONFIG_AWARE_SUBPACKAGES and text in path.read_text("utf-8")
    ]
    assert not violations


def test_import_starts_no_backend_and_sets_no_global_state():
    script = """
import sys
import jaxrobust.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jaxrobust import Smoothing, Threat, attack, certify, predict, transforms
Smoothing(pixel=0.1), Threat(rotation=5)
assert before.items() <= jax.config.values.items()
assert not {"orbax", "matplotlib", "tensorflow_datasets"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_exported_names_exist():
    assert all(hasattr(jaxrobust, name) for name in jaxrobust.__all__)


@pytest.mark.parametrize("name", RELEASED_API)
def test_released_name_keeps_its_parameters(name):
    value = pkgutil.resolve_name(name)
    if expected := RELEASED_API[name]:
        parameters = inspect.signature(value).parameters
        assert set(expected) <= parameters.keys()
        positional = [
            x.name for x in parameters.values() if x.kind < x.KEYWORD_ONLY and x.name != "self"
        ]
        assert positional[: len(expected)] == expected[: len(positional)]

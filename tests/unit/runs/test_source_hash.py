"""The source hash changes with every reachable function and value, and with nothing else."""

import runpy
import subprocess
import sys

import pytest

from jaxrobust.runs.source_hash import hash_source

SOURCE = """
import collections, functools, pathlib, re, jax, numpy as np, flax.linen as nn
from scipy import interpolate

OFFSET = np.float32([1, 2])
CROP = slice(0, 24)
CHANNELS = range(33)
SCALAR_TYPE = np.float64
DTYPE = np.dtype("uint8")
PATTERN = re.compile("cat")
GAINS = collections.deque([0.25])
WEIGHTS_PATH = pathlib.Path(__file__).parent / "first.npy"
CURVE = interpolate.CubicSpline([0, 1, 2], [0, 0.75, 1])

class Scaler:
    power = 3
    def __init__(self, factor):
        self.factor = factor
    @functools.cached_property
    def bias(self):
        return 0.125
    def __call__(self, x):
        return self.factor * x ** self.power + self.bias

class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x)

@jax.custom_vjp
def quantize(x):
    return x.round()
quantize.defvjp(lambda x: (x.round(), None), lambda _, cotangent: (5 * cotangent,))

def shift(x, amount, default=6):
    return x + amount + OFFSET

def use_library_values(x):
    return CROP, CHANNELS, SCALAR_TYPE, DTYPE, PATTERN, GAINS, WEIGHTS_PATH, CURVE(x)

def unused():
    return 100

def load():
    steps = [Scaler(7), jax.vmap(functools.partial(shift, amount=8)), quantize, Network(), np.tanh]
    return jax.jit(lambda x: [step(x) for step in [*steps, use_library_values]])
"""


def hash_file(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    return hash_source([runpy.run_path(str(path))["load"]()]).source


def assert_edit_changes_hash(directory, old, new):
    edited = SOURCE.replace(old, new)
    assert hash_file(directory / "a.py", SOURCE) != hash_file(directory / "b.py", edited)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1, 2]", "[1, 3]"),
        ("power = 3", "power = 2"),
        ("Dense(4)", "Dense(5)"),
        ("5 * cot", "4 * cot"),
        ("default=6", "default=5"),
        ("Scaler(7)", "Scaler(6)"),
        ("amount=8", "amount=7"),
        ("x + amount", "x - amount"),
        ("np.tanh", "np.sinh"),
    ],
)
def test_source_hash_changes_with_reachable_code(tmp_path, old, new):
    assert_edit_changes_hash(tmp_path, old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("slice(0, 24)", "slice(0, 25)"),
        ("range(33)", "range(34)"),
        ("np.float64", "np.float16"),
        ("uint8", "int8"),
        ('"cat"', '"dog"'),
        ("[0.25]", "[0.5]"),
        ("first.npy", "second.npy"),
        ("0.125", "0.375"),
        ("0.75", "0.7500001"),
    ],
)
def test_source_hash_changes_with_value_of_library_type(tmp_path, old, new):
    assert_edit_changes_hash(tmp_path, old, new)


def test_source_hash_ignores_comments_location_and_unreachable_code(tmp_path):
    edited = SOURCE.replace("100", "101").replace("+ OFFSET\n", "+ OFFSET  # A comment.\n\n")
    assert hash_file(tmp_path / "moved/b.py", edited) == hash_file(tmp_path / "a.py", SOURCE)


@pytest.mark.slow
def test_source_hash_is_equal_in_another_process(tmp_path):
    (tmp_path / "b.py").write_text(
        f"{SOURCE}\nfrom jaxrobust.runs.source_hash import hash_source\n"
        "print(hash_source([load()]).source)"
    )
    output = subprocess.check_output([sys.executable, tmp_path / "b.py"], text=True)
    assert output.strip() == hash_file(tmp_path / "a.py", SOURCE)


def test_source_hash_follows_imported_user_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "hashed_helper.py").write_text("THRESHOLD = 1")
    source = "import hashed_helper\ndef load():\n    return lambda: hashed_helper.THRESHOLD\n"
    hash_before = hash_file(tmp_path / "a.py", source)
    sys.modules["hashed_helper"].THRESHOLD = 2
    assert hash_file(tmp_path / "a.py", source) != hash_before
    del sys.modules["hashed_helper"]


def test_source_hash_changes_with_weights_of_torch_module():
    torch = pytest.importorskip("torch")
    network = torch.nn.Sequential(torch.nn.Linear(2, 2).to(torch.bfloat16))
    roots = [lambda images: network(images)]
    hash_before = hash_source(roots).source
    assert hash_source(roots).source == hash_before
    torch.nn.init.constant_(network[0].bias, 5)
    assert hash_source(roots).source != hash_before

import re
import runpy
import shlex

import pytest

from jaxrobust import InputError
from jaxrobust.configs import get_config, list_config_names
from jaxrobust.configs.tss import PUBLISHED
from tests.helpers import ROOT

CONFIG_FILES = sorted((ROOT / "configs").rglob("*.py"))


def test_get_config_returns_independent_locked_copies():
    config = get_config("demo")
    config.threat.rotation = 1
    assert get_config("demo").threat.rotation == 50
    with pytest.raises(AttributeError):
        config.threat.rotaton = 1


def test_get_config_suggests_name_for_typo():
    with pytest.raises(InputError, match="mnist_rotation"):
        get_config("mnist_rotaton")


def test_config_names_are_unique_across_files():
    function_count = sum(
        len(re.findall(r"^def get\w*_config\(", path.read_text(), re.MULTILINE))
        for path in CONFIG_FILES
    )
    assert len(list_config_names()) == function_count


@pytest.mark.parametrize("path", CONFIG_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_config_file_opens_with_valid_command_and_expected_result(path):
    docstring = runpy.run_path(str(path))["__doc__"]
    commands = re.findall(r"^    jaxrobust .*", docstring.replace("\\\n", ""), re.MULTILINE)
    assert commands
    assert "Expected result:" in docstring
    for argument in shlex.split(" ".join(commands)):
        flag, _, value = argument.partition("=")
        if flag == "--config":
            assert value in list_config_names()
        elif flag.startswith("--config."):
            section, field = flag.split(".")[1:]
            assert field in get_config("demo")[section]


@pytest.mark.parametrize("name", PUBLISHED)
def test_tss_config_states_its_published_accuracy(name):
    dataset, _, row = name.partition("_")
    factory = runpy.run_path(str(ROOT / f"configs/tss/{dataset}.py"))[f"get_{row}_config"]
    assert f"Published: {PUBLISHED[name]}%" in factory.__doc__
    assert factory().published == name
    assert not factory().threat.clip

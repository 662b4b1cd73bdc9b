"""The command's messages for invalid input, within this process."""

import re

import numpy as np
import pytest

from jaxrobust.configs import list_config_names
from tests.helpers import run_command

ATTACK_DIGITS = ["attack", "--config=photos", "--config.data.test=digits:test"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["certfy"], "attack, report; got 'certfy'. Did you mean certify?"),
        (["train", "--config=mnist_rotaton"], "Did you mean mnist_rotation?"),
        (["train", "--config=rotation"], "mnist_rotation"),
        (["train"], "needs --config"),
        (["train", "--config=mnist_rotation"], "--config.data.train=FILE.npz"),
        (["demo", "--confg=demo"], "Did you mean config?"),
        (["demo", "--config.data.tst=x"], 'Did you mean "test"'),
        (["demo", "--config.threat.rotaton=3"], 'Did you mean "rotation"'),
        (["demo", "--config.model.name=resnet_50"], "Did you mean resnet50?"),
        (["demo", "--config.train.epochs=many"], "epochs=many"),
        (["demo", "--config.threat.scaling=3/2"], "scaling=1.5"),
        (["demo", "--processes=2"], "--coordinator=HOST:PORT"),
        ([*ATTACK_DIGITS, "--config.threat.linf=8"], "8/255"),
        (["certify", "--config=demo"], "no trained model"),
        (["report"], "no run"),
        (["report", "--config=demo"], "but not --config"),
    ],
)
def test_command_prints_one_line_for_invalid_arguments(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_command(*arguments, f"--workdir={tmp_path / 'run'}")
    output = capsys.readouterr().err
    assert message in output
    assert len(output.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.full((2, 8, 8, 1), -2.4), [0, 1], "span -2.4 to -2.4. If they are normalised"),
        (np.zeros((2, 3, 8, 8)), [0, 1], "NHWC"),
        (np.zeros((2, 8, 8, 1)), [0], "2 images but 1 labels"),
        (np.zeros((2, 8, 8, 1)), [0, 3], "Label 3 is outside the model's 3 classes"),
    ],
)
def test_command_rejects_invalid_data(images, labels, message, tmp_path, capsys):
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    overrides = [f"--config.data.train={tmp_path / 'data.npz'}", "--config.model.classes=3"]
    with pytest.raises(SystemExit):
        run_command("train", "--config=demo", f"--workdir={tmp_path}", *overrides)
    assert message in capsys.readouterr().err


def test_help_lists_shipped_configs(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("--help")
    assert set(list_config_names()) <= set(re.findall(r"\w+", capsys.readouterr().out))

"""Upgrades of stored JSON as it is read."""

import dataclasses
import json

import pytest

from jaxrobust.attacks import ATTACKS
from jaxrobust.runs.migrations import migrate_attack_setting
from jaxrobust.runs.schema import encode_attack
from tests.unit.runs.helpers import STORED_RUNS


def test_migrated_definition_equals_encoded_attack():
    stored = json.loads((STORED_RUNS / "adversarial/attack/3/setting.json").read_text())
    expected = encode_attack(dataclasses.replace(ATTACKS["spsa"], steps=2))
    assert migrate_attack_setting(stored)["definitions"][-1] == json.loads(json.dumps(expected))


def test_migration_does_not_evaluate_definitions():
    with pytest.raises(ValueError, match="malformed"):
        migrate_attack_setting({"definitions": ["Attack(steps=os.getpid())"]})

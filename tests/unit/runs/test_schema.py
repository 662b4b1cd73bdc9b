"""The mapping between Python attributes and stored keys."""

import dataclasses
import json

import pytest

from jaxrobust.attacks import ATTACKS
from jaxrobust.runs import rows, schema
from jaxrobust.runs.directory import read_record
from jaxrobust.runs.results import load_results
from tests.unit.runs.helpers import STORED_RUNS


def assert_has_declared_keys(stored, typed_dict):
    assert typed_dict.__required_keys__ <= stored.keys()
    assert stored.keys() <= typed_dict.__required_keys__ | typed_dict.__optional_keys__


def test_schema_keeps_key_of_renamed_attribute():
    renamed_type = dataclasses.make_dataclass("Renamed", ["sample_count"])
    example_schema = schema.Schema("example", schema.Field("draws", attribute="sample_count"))
    assert example_schema.encode(renamed_type(3)) == {"draws": 3}
    assert renamed_type(**example_schema.decode({"draws": 3})) == renamed_type(3)


def test_schema_rejects_undeclared_attribute():
    extended_type = dataclasses.make_dataclass("Extended", ["count", "parts", "batch", "stride"])
    with pytest.raises(TypeError, match="stride"):
        schema.ANCHORS.encode(extended_type(1, 2, 3, 4))


def test_encode_attack_returns_json_for_every_named_attack():
    for attack in ATTACKS.values():
        json.dumps(schema.encode_attack(attack))


def test_encode_attack_stores_all_fields_of_class_without_schema():
    attack_type = dataclasses.make_dataclass("RandomSearch", ["steps", "patch_size"])
    expected = {"kind": "RandomSearch", "steps": 5, "patch_size": 2}
    assert schema.encode_attack(attack_type(5, 2)) == expected


@pytest.mark.parametrize(
    ("run_name", "stage", "row_type"),
    [
        ("fixed", "certify", rows.CertifyRow),
        ("barrage", "evaluate", rows.EvaluateRow),
        ("corruptions", "corruptions", rows.CorruptionsRow),
        ("barrage", "attack", rows.AttackRow),
        ("smoothing", "attack", rows.AttackRow),
    ],
)
def test_stored_rows_and_records_have_declared_keys(run_name, stage, row_type):
    record = read_record(STORED_RUNS / run_name, stage)
    assert_has_declared_keys(record, schema.Record)
    assert_has_declared_keys(record["about"], schema.About)
    row = load_results(STORED_RUNS / run_name, stage)[0]
    assert_has_declared_keys(row, row_type)
    if stage == "attack":
        assert_has_declared_keys(row["setting"], rows.AttackSetting)

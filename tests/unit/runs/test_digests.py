"""The digests that tie rows to settings and images."""

from jaxrobust.runs import schema
from jaxrobust.runs.digests import hash_settings, merge_image_digests

SETTINGS = {"seed": 0, "anchors": {"count": 5}, "defense": {"name": "/a/b.py:fog"}}
SETTINGS_HASH = "7697bde74c70b6b8"


def test_hash_settings_is_frozen():
    assert hash_settings(SETTINGS) == SETTINGS_HASH


def test_hash_settings_ignores_new_field_only_at_its_legacy_value(monkeypatch):
    monkeypatch.setitem(schema.ANCHORS.legacy_values, "stride", 1)
    is_unchanged = [
        hash_settings(SETTINGS | {"anchors": {"count": 5, "stride": stride}}) == SETTINGS_HASH
        for stride in (1, 2, None)
    ]
    assert is_unchanged == [True, False, False]


def test_merge_image_digests_gives_restored_image_a_new_revision():
    digests = {}
    for image_hash in ("a", "a", "b", "a"):
        digests = merge_image_digests(digests, {"7": image_hash})
    assert digests == {"7": "a.2"}

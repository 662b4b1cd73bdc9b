"""The digest that ties each stored row to the settings, model, code and image that produced it.

Rows hold these digests, so the bytes that they hash must not change.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from jaxrobust.runs import schema
from jaxrobust.runs.schema import Json, Record

DIGEST_KEY = "digest"
_CODE_FILE = re.compile(r".*[/\\]([^/\\]+\.py:\w+)")


class RowDigests:
    """The digests that rows must have to count under a record and, for `attack`, one setting.

    Attributes:
        accepts_format_1: Whether rows without a digest count too.
    """

    def __init__(self, record: Record, setting: Mapping[str, Any] | None = None) -> None:
        self.accepts_format_1 = record["format"] == 1
        self._settings_digest = hash_settings({**record["settings"], **(setting or {})})
        self._image_digests = record.get("images", {})

    def get_digest(self, image_id: int) -> str:
        """Returns the digest that a row of the image `image_id` must have."""
        image_digest = self._image_digests.get(str(image_id))
        return f"{self._settings_digest}:{image_digest}" if image_digest else self._settings_digest

    def add_digest(self, row: Mapping[str, Any]) -> Json:
        """Returns a copy of `row` with its digest, ready to be stored."""
        return {**row, DIGEST_KEY: self.get_digest(row["id"])}


def merge_image_digests(stored: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """Returns a record's `images`, in which a changed image has a new "HASH.REVISION".

    An image that is restored gets a new revision too, since its attacked copy has been overwritten.
    """
    merged = dict(stored)
    for image_id, digest in current.items():
        stored_digest, _, revision = stored.get(image_id, ".-1").partition(".")
        if stored_digest != digest:
            merged[image_id] = f"{digest}.{int(revision) + 1}"
    return merged


def strip_image_revision(digest: str) -> str:
    """Returns the HASH of a "HASH.REVISION" in a record's `images`."""
    return digest.partition(".")[0]


def hash_settings(settings: Mapping[str, Any]) -> str:
    """Returns a hash that depends on neither the order of keys nor fields with legacy values."""
    return hash_json(_canonicalize_value(settings))


def hash_training_settings(record: Record) -> str:
    """Returns the digest that the checkpoints of a `train` record carry."""
    settings = record["settings"]
    return hash_json(_canonicalize_value(settings, schema.get_settings_key("train", settings)))


def hash_json(value: Any) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def hash_format_1_setting(stored: Json) -> str:
    """Returns the hash under which format 1 listed an unmigrated attack setting as planned."""
    return hash_json(stored)[:12]


def strip_code_directory(value: Any) -> Any:
    """Returns "FILE.py:NAME" without its directory, so that code can move. Others pass through."""
    match = isinstance(value, str) and ".py:" in value and _CODE_FILE.fullmatch(value)
    return match[1] if match else value


def _canonicalize_value(value: Any, key: str = "") -> Any:
    """Drops each key whose value its absence implies, which is null unless the schema says so."""
    if isinstance(value, dict):
        implied = schema.get_legacy_values(key, value)
        items = ((name, _canonicalize_value(item, name)) for name, item in value.items())
        return {name: item for name, item in items if item != implied.get(name)} or None
    if isinstance(value, list | tuple):
        return [_canonicalize_value(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return strip_code_directory(value)

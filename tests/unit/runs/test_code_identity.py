"""The rules by which user-defined code keeps its id in a run."""

import numpy as np
import pytest

from jaxrobust.runs import code_identity
from jaxrobust.runs.code_identity import CodeIdentity, CodeRegistry


def make_identity(is_opaque, trace="trace", source="source", output=1.0):
    return CodeIdentity(trace, is_opaque, [source], lambda: np.full(4, output))


@pytest.mark.parametrize(
    ("is_opaque", "is_upgraded", "changes", "expected"),
    [
        (False, False, {}, True),
        (False, False, {"source": "edited"}, True),
        (False, False, {"trace": "other"}, False),
        (False, True, {"trace": "other", "output": 1.00001}, True),
        (False, True, {"trace": "other", "output": 1.1}, False),
        (False, True, {"trace": "other", "source": "edited"}, False),
        (True, False, {}, True),
        (True, False, {"source": "edited"}, False),
        (True, False, {"output": 1.1}, False),
        (True, True, {"trace": "other"}, True),
        (True, True, {"source": "edited"}, False),
    ],
)
def test_registry_keeps_id_only_for_same_code(
    monkeypatch, is_opaque, is_upgraded, changes, expected
):
    first_registry = CodeRegistry(None)
    stored_id = first_registry.resolve_identities(make_identity(is_opaque))
    if is_upgraded:
        monkeypatch.setattr(code_identity, "get_versions", lambda: {"jax": "99"})
    registry = CodeRegistry({"format": 2, "code": first_registry.entries})
    current_id = registry.resolve_identities(make_identity(is_opaque, **changes))
    assert (current_id == stored_id) == expected

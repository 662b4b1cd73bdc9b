"""The on-disk cache of imports that have been checked. An entry is a directory."""

import contextlib
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from jaxrobust._version import __version__


def get_entry_path(*key: object) -> Path:
    """Returns the path of the entry for the `repr` of `key`. If it exists, it is complete."""
    digest = hashlib.sha256(repr((__version__, key)).encode()).hexdigest()
    return platformdirs.user_cache_path("jaxrobust") / "imports" / digest[:32]


@contextlib.contextmanager
def create_entry(path: Path) -> Iterator[Path]:
    """Yields an empty directory, which is atomically renamed to `path` unless an error occurs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial", dir=path.parent) as temporary:
        directory = Path(temporary, "entry")
        directory.mkdir()
        yield directory
        try:
            directory.rename(path)
        except OSError:
            if not path.is_dir():  # Otherwise, another process has created the same entry.
                raise


def hash_file(path: Path) -> str:
    """Returns the SHA-256 hash of a file's contents, for a key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

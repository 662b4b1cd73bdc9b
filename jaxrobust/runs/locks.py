"""File locks that are released when their process is killed, with or without `flock`."""

import _thread
import contextlib
import errno
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from jaxrobust.errors import InputError

_LEASE_SECONDS = 60.0
_FLOCK_UNAVAILABLE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_stage_lock(
    workdir: Path, stage: str, process_index: int = 0
) -> contextlib.AbstractContextManager:
    """Takes one process's lock on `stage`, and returns a context that releases it.

    Raises:
        InputError: If a running process holds it.
    """
    name = f".{stage}.{process_index}" if process_index else f".{stage}"
    try:
        return _acquire_lock(workdir / f"{name}.lock")
    except filelock.Timeout:
        raise InputError(f"Another process is running {stage} in {workdir}.") from None


def check_secondary_locks(workdir: Path, stage: str) -> None:
    """Raises InputError if a process of an earlier launch has outlived its process 0."""

    def check_lock(process_index: int) -> None:
        with acquire_stage_lock(workdir, stage, process_index):
            pass

    suffixes = {path.name.split(".")[2] for path in workdir.glob(f".{stage}.*.*")}
    indices = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
    with ThreadPoolExecutor(len(indices) or 1) as pool:  # Stale leases expire concurrently.
        list(pool.map(check_lock, indices))


def _acquire_lock(path: Path) -> contextlib.AbstractContextManager:
    """Uses `flock`, or else a lease that expires when its holder stops renewing it.

    filelock's default fallback is a marker that only the holder's node can reclaim, which would
    lock out a job that is requeued to other nodes.
    """
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNAVAILABLE:
            raise
    lease = filelock.SoftFileLease(
        path.with_suffix(".lease"), lease_duration=_LEASE_SECONDS, on_compromise=_interrupt_run
    )
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)


def _interrupt_run(compromise: filelock.LeaseCompromise) -> None:
    """Stops a process that has lost its lease, since another launch may now be writing."""
    warnings.warn(f"Lost the lock {compromise.lock_file}: {compromise.reason}.", stacklevel=1)
    if callable(signal.getsignal(signal.SIGINT)):
        _thread.interrupt_main()
    else:  # A shell's background job ignores SIGINT.
        signal.raise_signal(signal.SIGTERM)

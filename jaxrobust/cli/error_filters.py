"""Hides the secondary errors that follow a failed checkpoint read.

When one read fails, Orbax closes its event loop while other reads are pending. Each of those then
reports an error, at any later time. Hiding them needs process-wide hooks, which only the command
may install.
"""

import logging
import re
import sys
import traceback
import warnings
from typing import Any

_ABANDONED_READ = re.compile("orbax|OCDBT|Event loop is closed")


def install_abandoned_read_filters() -> None:
    """Filters asyncio's log, unraisable exceptions and warnings for the rest of the process."""
    previous_hook = sys.unraisablehook

    def is_unrelated_record(record: logging.LogRecord) -> bool:
        return not _ABANDONED_READ.search(logging.Formatter().format(record))

    def forward_unrelated_error(unraisable: Any) -> None:
        if not _ABANDONED_READ.search("".join(traceback.format_exception(unraisable.exc_value))):
            previous_hook(unraisable)

    logging.getLogger("asyncio").addFilter(is_unrelated_record)
    sys.unraisablehook = forward_unrelated_error
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)

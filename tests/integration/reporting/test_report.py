"""Reports on the stored runs of release 0.2.0, and the imports that a report needs."""

import subprocess
import sys

from jaxrobust.experiments.reporting import report
from tests.unit.runs.helpers import LAUNCHES, enter_stored_runs


def test_report_covers_every_stored_run(tmp_path, monkeypatch):
    text = report(enter_stored_runs(tmp_path, monkeypatch))
    assert "unfinished" not in text.lower()
    assert all(workdir in text for workdir, _, _ in LAUNCHES if workdir != "surrogates")


def test_report_does_not_import_orbax():
    script = "import sys, jaxrobust.experiments.reporting; assert 'orbax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

"""Progress in a log, where there are no bars."""

import time

from ggufpress.cli import progress
from ggufpress.core import events


def wait_for(text, capsys):
    printed, deadline = "", time.monotonic() + 30
    while text not in printed and time.monotonic() < deadline:
        time.sleep(0.01)
        printed += capsys.readouterr().err
    return printed


def test_a_step_that_reports_nothing_is_not_silent(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.05)
    with progress.progress_shown(), events.step("Proving"):
        with events.step("Writing", 4) as advance:
            advance(1)
            assert "Writing: 25%" in wait_for("Writing: 25%", capsys)
        assert "Proving: still running after" in wait_for("Proving: still running", capsys)

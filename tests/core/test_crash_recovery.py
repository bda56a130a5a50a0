"""Recovery after SIGKILL: a sample of the runs of `python -m benchmarks.kills`."""

import pytest

from benchmarks.kills import kill_in


@pytest.mark.parametrize("phase", ["compaction", "workflow", "undo"])
def test_killed_process_resumes_without_data_loss(harness, phase):
    kill_in(harness, phase, seed=1)
    assert harness.read_completed_output("resumed") == "yes"
    assert not harness.server.validation_errors

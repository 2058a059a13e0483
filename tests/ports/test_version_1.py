from pathlib import Path

import shadowcap
from tests.ports.version_1_program import run_program


def test_a_format_1_journal_replays_results_that_were_handles():
    journal = Path(__file__).with_name("version-1.scap")
    assert shadowcap.open_journal(journal).version == 1
    with shadowcap.replay(journal):
        assert run_program() == ("hello Ann", 2, 2, 7)

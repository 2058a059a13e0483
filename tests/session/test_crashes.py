import re

from tests.journal.conftest import mapped_ring  # noqa: F401


def test_returned_runs_replay_whenever_the_process_is_killed(run_python, mapped_ring):  # noqa: F811
    done = run_python("from tests.session.crash_campaign import run_campaign; run_campaign(6)")
    assert int(re.search(r"all (\d+) runs", done.stdout)[1]) > 0

"""The keys of `dump --format jsonl` are public, and independent of the internal field names."""

from pathlib import Path

from tests.support.commands import run_shadowcap

JOURNAL_PATH = Path(__file__).parent.parent / "journal/version-1.scap"
GOLDEN_PATH = Path(__file__).with_name("version-1-dump.txt")
MAX_LINE_LENGTH = 600  # the golden file omits the rest of large payloads


def test_dump_of_a_version_1_journal_matches_the_golden_file():
    result = run_shadowcap("dump", "--format", "jsonl", JOURNAL_PATH)
    lines = [line[:MAX_LINE_LENGTH] for line in result.out.splitlines()]
    assert lines == GOLDEN_PATH.read_text("utf-8").splitlines()

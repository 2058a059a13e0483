"""Loading and validating a `Policy`."""

from datetime import UTC, datetime, timedelta

import pytest

import shadowcap
from shadowcap import Policy, Rule

TOML = """
sample_rate = 0.25
buffer_size = "2 MiB"
duration = "10m"
expires_at = 2031-01-31T18:00:00Z
store = ["redacted", "plain"]

[[rules]]
route = "GET /health"
record = false
"""


def test_a_file_reads_as_the_same_policy_in_code(tmp_path):
    file = tmp_path / "policy.toml"
    file.write_bytes(TOML.replace("\n", "\r\n").encode("utf-8-sig"))
    policy = Policy(
        sample_rate=0.25,
        buffer_size=2 << 20,
        duration=timedelta(minutes=10),
        expires_at=datetime(2031, 1, 31, 18, tzinfo=UTC),
        store=["plain", "redacted"],
        rules=[Rule(route="GET /health", record=False)],
    )
    assert Policy.load(file) == policy == Policy.from_toml(policy.to_toml())


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sample_rate = 1.5", "sample_rate must be"),
        ("sample_rate = nan", "sample_rate must be"),
        ("sample_rate = true", "sample_rate must be"),
        ("sample_rte = 1", "did you mean sample_rate"),
        ('buffer_size = "8 parsecs"', "buffer_size must be"),
        ("buffer_size = 10", "buffer_size must be"),
        ("duration = 0", "duration must be"),
        ("expires_at = 2031-01-31T18:00:00", "expires_at must be"),
        ('store = "plain"', "store must be"),
        ('store = ["secret"]', "store must be"),
        ('keep_failed = "yes"', "keep_failed must be"),
        ("delete_exported = true", "export_to"),
        ("[[rules]]\nrecord = false", "rules\\[0\\]: a rule needs a route"),
        ('[[rules]]\nroute = "x"\nrecrod = false', "rules\\[0\\]: .*did you mean record"),
        ('[[rules]]\nresource = "x"\nsample_rate = 0.5', "rules\\[0\\]: sample_rate is for whole runs"),
        ("sample_rate =", "line 1"),
    ],
)
def test_an_invalid_policy_raises_and_names_its_key(tmp_path, directory, text, named):
    (tmp_path / "policy.toml").write_text(text + "\n")
    with pytest.raises(ValueError, match=f"policy.toml: .*{named}"):
        shadowcap.capture(directory, policy=tmp_path / "policy.toml")
    assert not directory.exists()


def test_an_exporter_s_credentials_are_not_shown():
    assert "hunter2" not in repr(
        Policy(export_to="ftp://me:hunter2@host/x", export_options={"key": "hunter2"})
    )


@pytest.mark.parametrize("route", ["GET /users/*", "GET /users/{id}", "GET /users/<int:id>", "/users/{id}"])
def test_a_route_can_be_written_as_its_framework_writes_it(directory, route):
    with shadowcap.capture(directory, policy=Policy(rules=[Rule(route=route, record=False)])):
        for name in ("GET /users/7", "GET /orders/7"):
            shadowcap.entry(name)(lambda: None)()
    assert [run.name for run in shadowcap.open_journal(directory).runs()] == ["GET /orders/7"]

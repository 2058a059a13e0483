"""Rules match methods and host names in any case, and a rule that never matched is reported."""

import pytest

import shadowcap
from shadowcap import Policy, Rule, capture
from shadowcap._journal.format.events import OperationInfo
from shadowcap._record.capture.policy import PolicyRules
from tests.capture.support import job


@pytest.mark.parametrize(
    "route", ["POST /Pay", "post /Pay", "Post  /P*", " post /{id} ", "post *", "post*", "/Pay"]
)
@pytest.mark.parametrize("name", ["POST /Pay", "post /Pay"])
def test_the_method_of_a_route_matches_in_any_case(route, name):
    assert not PolicyRules(Policy(rules=[Rule(route=route, record=False)])).get_route_rules(name).record


@pytest.mark.parametrize(
    ("route", "name"), [("post /pay", "POST /Pay"), ("get /Pay", "POST /Pay"), ("job", "JOB")]
)
def test_paths_and_entry_names_are_case_sensitive(route, name):
    assert PolicyRules(Policy(rules=[Rule(route=route, record=False)])).get_route_rules(name).record


@pytest.mark.parametrize("operation", ["POST", "post", "Post", "p*"])
@pytest.mark.parametrize("resource", ["api.example.com", "API.Example.com", "*.EXAMPLE.com"])
def test_the_method_and_host_of_a_call_match_in_any_case(resource, operation):
    route = PolicyRules(Policy(rules=[Rule(resource=resource, operation=operation, store=[])])).default
    assert route.get_operation_policy(OperationInfo("api.example.com", "POST").pack()).store == ()
    assert route.get_operation_policy(OperationInfo("api.example.com", "GET").pack()).store != ()


def test_rules_that_never_matched_are_counted_and_logged_at_the_end(directory, caplog):
    rules = [
        Rule(route="job", sample_rate=1),
        Rule(route="jbo", record=False),
        Rule(operation="put", max_payload_size=1000),
        Rule(route="job", operation="ptu", store=[]),
    ]
    with capture(directory, policy=Policy(rules=rules)) as session:
        job("first")
        assert session.statistics().unmatched_rules == (rules[1], rules[3])
        assert not caplog.messages
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "rules[1] of the policy (route = 'jbo') matched nothing in this process",
        "rules[3] of the policy (route = 'job', operation = 'ptu') matched nothing in this process",
    ]


def test_a_process_that_saw_no_run_reports_no_rule(directory, caplog):
    with shadowcap.capture(directory, policy=Policy(rules=[Rule(route="job", record=False)])):
        pass
    assert not caplog.messages

"""Values compare by canonical form, and each difference has a field path."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowcap._codec.comparison import find_differences, find_opaque_paths, get_comparison_key
from shadowcap._codec.encoder import encode
from shadowcap._codec.field_paths import FieldPaths
from shadowcap._codec.formatting import format_packed
from shadowcap._codec.json_codec import from_json, to_json
from shadowcap._codec.msgpack_io import unpack_tree
from shadowcap._codec.placeholders import has_wildcard
from shadowcap._codec.substitutes import Reference
from shadowcap._errors import JournalError

WILDCARD, OTHER_WILDCARD, MUST_MATCH = (
    "shadowcap-any-000000001",
    "shadowcap-any-000000002",
    "shadowcap-secret-000000001",
)
WILDCARD_INT, MUST_MATCH_INT = 7310520947000000001, 7310520946000000001


@dataclasses.dataclass
class OrderLine:
    sku: str
    quantity: int


def to_tree(value):
    return unpack_tree(encode(value)[0])


def is_equivalent(recorded, live, *ignore):
    """Compare by key, and assert that `find_differences` agrees."""
    paths = FieldPaths(ignore)
    equal = get_comparison_key(to_tree(recorded), paths) == get_comparison_key(to_tree(live), paths)
    assert equal == (find_differences(to_tree(recorded), to_tree(live), paths) == [])
    return equal


def test_order_in_dicts_and_sets_is_insignificant():
    assert is_equivalent(
        {"a": {1: 2, (3,): {4, 12}}, "b": float("nan")}, {"b": float("nan"), "a": {(3,): {12, 4}, 1: 2}}
    )


def test_types_and_signs_are_significant():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        0.0,
        -0.0,
        [1],
        (1,),
        {1},
        frozenset({1}),
        {1: 1},
        {True: 1},
        [],
        {},
        None,
    ]
    assert [[is_equivalent(a, b) for b in values] for a in values] == [
        [a is b for b in values] for a in values
    ]


scalar_values = st.sampled_from([None, 0, 1, True, 1.0, "", "a", b"a", float("nan")])
nested_values = st.recursive(
    scalar_values,
    lambda inner: (
        st.tuples(inner) | st.lists(inner, max_size=2) | st.dictionaries(scalar_values, inner, max_size=2)
    ),
    max_leaves=3,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(nested_values, nested_values, st.lists(st.sampled_from(["a", "[0]", "**.a", "*[1]"]), max_size=1))
def test_keys_are_equal_exactly_when_there_is_no_difference(first, second, ignore):
    is_equivalent(first, second, *ignore)
    assert is_equivalent(first, first, *ignore)


def test_a_difference_names_the_field():
    recorded = {"items": [OrderLine("a", 1), OrderLine("b", 2)], "gone": 1, "headers": {"a.b": {1}}}
    live = {"items": [OrderLine("a", 1), OrderLine("b", 3), None], "headers": {"a.b": {2}}}
    assert sorted(find_differences(to_tree(recorded), to_tree(live))) == [
        ("gone", "1", "absent"),
        ("headers['a.b'][*]", "1", "absent"),
        ("headers['a.b'][*]", "absent", "2"),
        ("items[1].quantity", "2", "3"),
        ("items[2]", "absent", "None"),
    ]


def test_long_strings_are_truncated_around_their_first_difference():
    [(_, recorded, now)] = find_differences("x" * 500 + "old" + "y" * 500, "x" * 500 + "new" + "y" * 500)
    assert ("xoldy" in recorded, "xnewy" in now, len(now) < 70) == (True, True, True)


@pytest.mark.parametrize(
    ("pattern", "recorded", "live"),
    [
        ("request_id", {"request_id": 1}, {}),
        ("items[*].quantity", {"items": (OrderLine("a", 1),)}, {"items": (OrderLine("a", 2),)}),
        ("items[0]", {"items": [1, 2]}, {"items": [3, 2]}),
        ("items[1]", {"items": [1, 2]}, {"items": [1]}),
        ("headers.X-Trace", {"headers": {b"X-Trace": 1}}, {"headers": {}}),
        ("headers['a.b']", {"headers": {"a.b": 1}}, {"headers": {"a.b": 2}}),
        ("**.trace_id", {"trace_id": 1, "a": [{"trace_id": 1}]}, {"a": [{"trace_id": 2}]}),
        ("callback", {"callback": print}, {"callback": print}),
    ],
)
def test_only_an_ignored_field_is_excluded_from_the_comparison(pattern, recorded, live):
    assert not is_equivalent(recorded, live)
    assert is_equivalent(recorded, live, pattern)
    assert not is_equivalent(recorded | {"other": 1}, live | {"other": 2}, pattern)


def test_a_bare_name_selects_only_a_top_level_entry():
    assert not is_equivalent({"a": {"id": 1}}, {"a": {"id": 2}}, "id")


@pytest.mark.parametrize(
    "pattern", ["", "a.", ".a", "a..b", "a[", "a[x]", "a[-1]", "**", "a.**", "a*", "a[0]b"]
)
def test_the_error_quotes_an_invalid_pattern(pattern):
    with pytest.raises(ValueError, match="is not a field path") as caught:
        FieldPaths([pattern])
    assert repr(pattern) in str(caught.value)


def test_empty_field_paths_are_falsy():
    assert (bool(FieldPaths([])), bool(FieldPaths(["a"]))) == (False, True)


def test_an_opaque_value_is_listed_unless_ignored():
    value = to_tree({"a": [1, (print,)], "b": OrderLine(iter(""), 1)})
    assert [path for path, _ in find_opaque_paths(value)] == ["a[1][0]", "b.sku"]
    assert find_opaque_paths(value, FieldPaths(["a", "b.sku"])) == []


@pytest.mark.parametrize(
    ("recorded", "live", "matches"),
    [
        (WILDCARD, "dummy", True),
        (WILDCARD, OTHER_WILDCARD, True),
        (f"Bearer {WILDCARD}".encode(), b"Bearer dummy", True),
        (f"db://u:{WILDCARD}@h/{OTHER_WILDCARD}", "db://u:a@h/b", True),
        ({WILDCARD: 1, OTHER_WILDCARD: 2}, {"b": 2, "a": 1}, True),
        ({WILDCARD}, {"dummy"}, True),
        (WILDCARD_INT, 5, True),
        (WILDCARD, "", False),
        (WILDCARD, None, False),
        (WILDCARD, b"dummy", False),
        (WILDCARD, MUST_MATCH, False),
        (WILDCARD_INT, MUST_MATCH_INT, False),
        (MUST_MATCH, "dummy", False),
        (MUST_MATCH, MUST_MATCH.replace("1", "2"), False),
        ("dummy", WILDCARD, False),
        (f"a{WILDCARD}a", "aa", False),
        (f"db://u:{WILDCARD}@h", "db://u:a@other", False),
        (f"/?token={WILDCARD}", f"/?token={WILDCARD}&admin=1", False),
        ({WILDCARD: 1}, {"a": 2}, False),
    ],
)
def test_a_wildcard_matches_any_text_at_its_position(recorded, live, matches):
    assert (find_differences(to_tree(recorded), to_tree(live)) == []) is matches


def test_the_number_of_a_wildcard_is_insignificant():
    assert is_equivalent([f"a {WILDCARD}", WILDCARD_INT], [f"a {OTHER_WILDCARD}", WILDCARD_INT + 1])
    assert not is_equivalent({WILDCARD, OTHER_WILDCARD}, {WILDCARD})
    found = [has_wildcard(encode([value])[0]) for value in (WILDCARD, WILDCARD_INT, MUST_MATCH, "plain")]
    assert found == [True, True, False, False]


def test_a_value_is_formatted_as_one_printable_line():
    value = {"a": (1,), "b": OrderLine("\x1b[2J\n", 2), "c": KeyError("k"), "d": Reference("handle", (3,))}
    expected = (
        r"{'a': (1,), 'b': OrderLine(sku='\x1b[2J\n', quantity=2), 'c': KeyError('k'), 'd': <handle 3>}"
    )
    assert format_packed(encode(value)[0]) == expected
    assert format_packed(encode(list(range(999)))[0], 12) == "[0, 1, 2,..."
    assert format_packed(from_json({"$opaque": ["\x1b\u202e"]})) == r"<opaque \x1b\u202e>"


def test_json_is_strict_and_plain_values_are_not_escaped():
    value = {"a": [1, 1.0, None, "é"], "b": b"\0", "c": float("-inf"), "d": {1: (2,)}, "e": "\ud83d\ude00"}
    data = encode(value)[0]
    text = json.dumps(to_json(data), allow_nan=False, ensure_ascii=False).encode()
    assert json.loads(text) == {
        "a": [1, 1.0, None, "é"],
        "b": {"$bytes": "AA=="},
        "c": {"$float": "-inf"},
        "d": {"$map": [[1, {"$tuple": [2]}]]},
        "e": {"$text": "7aC97biA"},
    }
    assert from_json(json.loads(text)) == data


@pytest.mark.parametrize("value", [{"$what": []}, {"$bytes": "!"}, {"$date": []}, {"$map": 1}, {"$float": 1}])
def test_json_with_an_invalid_escape_is_a_journal_error(value):
    with pytest.raises(JournalError):
        from_json(value)

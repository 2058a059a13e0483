"""Regular expressions, matches and XML elements are data."""

import re
from xml.etree import ElementTree

import pytest
from lxml import etree

import shadowcap
from shadowcap._codec.decoder import decode
from shadowcap._codec.encoder import encode
from shadowcap._codec.sizes import OVERSIZED, limit_size
from tests.support.fakes import read_journal_bytes

DOCUMENT = '<order xmlns:n="urn:n" id="7">a<n:item>b<part/>c</n:item><item>d</item>e</order>'
parametrize_library = pytest.mark.parametrize("library", [ElementTree, etree])


def create_port(function):
    return shadowcap.wrap(function, "service", name="load")


@pytest.mark.parametrize(
    ("match", "expected_groups"),
    [
        (re.match(r"(a)(?P<rest>b)?", "Ac", re.IGNORECASE), ("A", None)),
        (re.fullmatch(r"(a|ab)", "ab"), ("ab",)),
        (re.compile(rb"(\d+)").search(b"12 3456", 2, 5), (b"34",)),
        (list(re.finditer(r"(\w)", "x y z"))[2], ("z",)),
    ],
)
def test_a_match_keeps_its_type_and_groups(record_and_replay, match, expected_groups):
    def scenario():
        result = create_port(lambda: match)()
        return type(result), result.groups(), result.span(), result.re

    assert record_and_replay(scenario) == (re.Match, expected_groups, match.span(), match.re)


def test_a_match_whose_offsets_redaction_changed_fails_with_the_cause(path):
    search = create_port(lambda: re.search(r"user=(\w+)", "password=hunter2-secret&user=ann"))
    with shadowcap.record(path):
        assert search()[1] == "ann"
    assert b"hunter2" not in read_journal_bytes(path)
    with pytest.raises(shadowcap.JournalError, match="secret was removed"), shadowcap.replay(path):
        search()


@parametrize_library
def test_an_element_keeps_its_type_and_content(record_and_replay, library):
    element = library.fromstring(DOCUMENT)

    def scenario():
        result = create_port(lambda: element)()
        return type(result), library.tostring(result)

    assert record_and_replay(scenario) == (type(element), library.tostring(element))


@parametrize_library
def test_an_element_argument_is_compared_and_mutated_on_replay(path, library):
    sign = create_port(lambda element: element.append(library.Element("signature")))
    with shadowcap.record(path):
        sign(library.fromstring('<order id="7">a</order>'))
    with shadowcap.replay(path):
        sign(order := library.fromstring('<order id="7">a</order>'))
    assert (order.attrib["id"], order.text, [child.tag for child in order]) == ("7", "a", ["signature"])
    with pytest.raises(shadowcap.MissingCall), shadowcap.replay(path):
        sign(library.fromstring('<order id="8">a</order>'))


@parametrize_library
def test_an_element_leaks_no_secret(path, library):
    text = '<a xmlns:n="urn:n"><n:Password>hunter2-first</n:Password><b token="hunter2-second"/></a>'
    with shadowcap.record(path):
        create_port(lambda: library.fromstring(text))()
    assert b"hunter2" not in read_journal_bytes(path)


@parametrize_library
def test_a_large_element_is_oversized(library):
    with limit_size(1000):
        assert encode(library.fromstring(f"<a>{'<b/>' * 1000}</a>")) == (OVERSIZED, True)


def test_an_inner_lxml_element_is_opaque():
    assert encode(etree.fromstring(DOCUMENT)[0])[1] is True


def test_rebuilding_an_lxml_element_reads_no_external_entity(tmp_path):
    (tmp_path / "entity").write_text("external text")
    text = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{(tmp_path / "entity").as_uri()}">]><a>&e;</a>'
    element = etree.fromstring(text, etree.XMLParser(resolve_entities=False))
    assert etree.tostring(decode(encode(element)[0])) == b"<a>&e;</a>"

"""The tutorials run in their own tests. These keep the manual's other examples and its links true."""

import ast
import re
import shlex
from importlib import import_module

import click
import pytest

import shadowcap
from shadowcap._cli import shadowcap as group
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def find_code_blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def strip_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", strip_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", strip_code_blocks(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in find_anchors(target)), f"{path}#{anchor}"


@for_each_page
def test_examples_use_names_that_exist(page):
    for node in (node for source in find_code_blocks(page, "python") for node in ast.walk(ast.parse(source))):
        match node:
            case ast.Attribute(value=ast.Name(id="shadowcap"), attr=name):
                assert hasattr(shadowcap, name), name
            case ast.ImportFrom(module=module, names=names) if module.startswith("shadowcap"):
                assert all(hasattr(import_module(module), alias.name) for alias in names), module


@for_each_page
def test_commands_take_the_options_that_are_shown(page):
    text = "".join(find_code_blocks(page, "sh|console")).replace("\\\n", " ")
    for name, rest in re.findall(r"^(?:\$ )?shadowcap (\w+)([^|\n]*)", text, re.MULTILINE):
        known = {
            option
            for parameter in group.get_command(click.Context(group), name).params
            for option in parameter.opts
        }
        words = shlex.split(rest.partition(".py ")[0], comments=True)
        assert {word.strip("[]") for word in words if word.lstrip("[").startswith("--")} <= known, name


def test_the_documented_policy_loads():
    (text,) = find_code_blocks(ROOT / "docs/production.md", "toml")
    assert len(shadowcap.Policy.from_toml(text).rules) == 3

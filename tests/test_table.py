"""The one table writer."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st
from pages import HOSTILE, Elements, from_markdown

from opbench.table import Strong, Table, notebook_html, stylesheet


def test_text_is_aligned_and_wrapped_to_the_width():
    table = Table(["name", "n", "reason"], [["a", 10, "one two three"], ["b", 2, ""]], right=["n"])
    assert table.text().splitlines() == ["name   n  reason", "a     10  one two three", "b      2"]
    assert table.text(18).splitlines()[1:3] == ["a     10  one two", "          three"]


def test_colour_only_when_asked():
    table = Table(["result"], [["FAILED"]])
    assert (table.text(), table.text(colour=True)) == ("result\nFAILED", "result\n\x1b[1;31mFAILED\x1b[0m")


@settings(max_examples=30, deadline=None)
@given(st.text(max_size=20) | st.sampled_from([HOSTILE, '"><b>', "\x1b[2J\n"]))
def test_any_cell_stays_text(name):
    table = Table([name, "status", "reason"], [[name, name, name]])
    assert table.text().replace("\n", "").isprintable()
    assert Elements(table.html()).tags == [
        "div",
        "table",
        "thead",
        "tr",
        *["th"] * 3,
        "tbody",
        "tr",
        "td",
        "td",
        "span",
        "td",
    ]
    assert from_markdown(table.markdown()).tags == [
        "table",
        "thead",
        "tr",
        *["th"] * 3,
        "tbody",
        "tr",
        *["td"] * 3,
    ]


def test_markdown_aligns_and_emphasises():
    assert (
        Table(["a", "b"], [[Strong("*"), 1]], right=["b"]).markdown()
        == "| a | b |\n| --- | --: |\n| **\\*** | 1 |"
    )


def test_a_notebooks_styles_reach_nothing_outside_the_output():
    rules = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", stylesheet(page=False)))
    assert rules and all(rule.strip().startswith(".opbench") for rule in rules)
    assert stylesheet(page=False) in notebook_html() and "body {" in stylesheet(page=True)

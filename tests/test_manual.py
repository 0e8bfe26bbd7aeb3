"""The manual as a whole. Tests beside each layer run its pages' examples."""

import re
import runpy
from pathlib import Path

import pytest

from opbench import ops
from opbench.params import resolving

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_op_is_described_and_runs_nightly():
    text = "".join(page.read_text() for page in PAGES)
    nightly = resolving.load("nightly").params
    assert nightly["ops"] == ops.__all__
    assert [name for name in nightly["shapes"] if f"`{name}(" not in text] == []
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []


def test_the_examples_of_the_built_in_ops_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ops.md").read_text(), re.DOTALL)
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    assert runpy.run_path(str(tmp_path / "examples.py"))["mixed"].shape == (5, 64)

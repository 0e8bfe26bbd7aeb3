"""A compiler's line numbers, turned into those of the Python file that holds the source."""

import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

BODY = ["void f(float* x) {", "  int i = 0;", "  x[i] = oops;", "}"]
TEXT = "\n".join(BODY)
SPELLINGS = [
    f"'''{TEXT}'''",
    f"r'''\n{TEXT}\n'''",
    f"'''\\\n#define TWO \\\n  2\n{TEXT}'''",
    f"'#include <cmath>\\n\\n' + '''\n{TEXT}'''",
    "textwrap.dedent('''\n    " + "\n    ".join(BODY) + "''')",
    "f'''\n// {1 + 1}\n" + TEXT.replace("{", "{{").replace("}", "}}") + "'''",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(above=st.integers(0, 30))
def test_any_spelling_of_the_string(tmp_path_factory, spelling, above):
    code = (
        "import textwrap, opbench.jit.origin as o"
        + "\n" * above
        + f"\ntext = {spelling}\norigin = o.find_origin(text)"
    )
    path = tmp_path_factory.mktemp("origin") / "mine.py"
    path.write_text(code)
    made = runpy.run_path(str(path))
    inner, outer = (text[: text.index("oops")].count("\n") + 1 for text in (made["text"], code))
    for message in (f"source:{inner}:9: note", f"source({inner}): note"):
        assert made["origin"].translate(message) == f"mine.py, line {outer}: note"

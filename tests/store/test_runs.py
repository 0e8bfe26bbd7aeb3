import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import opbench
from opbench.errors import UsageError
from opbench.store import tables, writing
from opbench.store.files import slug
from opbench.store.journal import Journal

COLUMNS = {"op": "str", "reason": "str", "time": "float", "bytes": "int", "flag": "bool", "samples": "list"}
ROWS = [
    {
        "op": "a",
        "reason": "=1+1\n\udc80",
        "time": float("inf"),
        "bytes": 2**60 + 1,
        "flag": True,
        "samples": [1.5],
    },
    {"op": "b", "reason": None, "time": None, "bytes": None, "flag": False, "samples": []},
]


@pytest.fixture
def folder(tmp_path):
    made = writing.new_folder(tmp_path)
    table = {"key": ["op"], "columns": COLUMNS}
    meta = {"tables": {"checks": table}, "jobs": [{"name": "job", "table": "checks", "planned": 2}]}
    writing.begin(made, meta, {"job": [{"op": "a"}, {"op": "b"}]})
    return made


def record(folder, rows):
    journal = Journal(folder, "job")
    with journal.recorder() as write:
        for row in rows:
            write(row)
    journal.write_outcome("", 1.0)


def test_rows_read_the_same_before_and_after_sealing(folder):
    record(folder, reversed(ROWS))
    before = opbench.load_run(folder)
    assert before.meta["state"] == "incomplete"
    after = writing.seal(folder, [])
    assert (after.meta["state"], after.meta["format_version"]) == ("complete", 1)
    assert list(after.checks["op"]) == ["a", "b"]
    assert after.checks["bytes"][0] == 2**60 + 1
    assert_frame_equal(before.checks, after.checks)


def test_a_job_that_claims_success_with_rows_missing_is_not_complete(folder):
    record(folder, [ROWS[0], ROWS[0] | {"time": 2.0}, ROWS[0] | {"op": "unplanned"}])
    run = writing.seal(folder, [])
    assert run.meta["state"] == "incomplete"
    assert run.unfinished == {"job": "it ended with 1 of 2 rows missing"}
    assert list(run.missing["op"]) == ["b"]
    assert list(run.checks["time"]) == [float("inf")]


def test_a_journal_cut_at_any_byte_keeps_its_whole_rows(folder):
    record(folder, ROWS)
    (file,) = folder.glob("jobs/job/rows-*")
    data = file.read_bytes()
    for length in range(len(data)):
        file.write_bytes(data[:length])
        assert len(Journal(folder, "job").recorded(["op"])) == data[:length].count(b"}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"format_version": 2}), "format version 2, newer than this opbench reads"),
        ('{"format_ver', "damaged"),
        ("[]", "damaged"),
        (json.dumps({"format_version": 1}), "lacks state"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(folder, text, words):
    (folder / "run.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        opbench.load_run(folder)


def test_a_damaged_table_says_so(folder):
    record(folder, ROWS)
    run = writing.seal(folder, [])
    (folder / "checks.parquet").write_text("junk")
    with pytest.raises(UsageError, match=r"checks\.parquet is damaged"):
        run.checks  # noqa: B018


def test_runs_made_at_once_do_not_collide_and_latest_is_the_newest(tmp_path):
    def make(_):
        made = writing.new_folder(tmp_path)
        writing.point_latest(made)
        assert (tmp_path / "latest").is_dir()
        return made

    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(make, range(200)))
    writing.point_latest(min(folders))
    assert len(set(folders)) == 200
    assert (tmp_path / "latest").resolve() == max(folders)
    with pytest.raises(UsageError, match=r"did you mean .*latest"):
        opbench.load_run(tmp_path)


def test_csv_keeps_text_as_text():
    rows = [{"a": '=cmd|"x",\ny', "b": -1.5}, {"a": "plain", "b": float("nan")}]
    read = list(csv.reader(io.StringIO(tables.as_csv(rows, "ab"))))
    assert read == [["a", "b"], ['\'=cmd|"x",\ny', "-1.5"], ["plain", ""]]


@given(
    st.lists(st.text(min_size=1) | st.sampled_from(["Op", "op", "OP", "../op", "o p", "o_p"]), unique=True)
)
def test_file_names_are_plain_and_distinct(names):
    slugs = [slug(name) for name in names]
    assert len(set(slugs)) == len(names)
    assert all(
        set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-") and len(name) < 80 for name in slugs
    )

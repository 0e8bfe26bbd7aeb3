"""`opbench pr` in real repositories. Planted slowdowns are sleeps, far outside any noise."""

import os
import re
import signal
from xml.etree import ElementTree

import pytest
from github_stand_in import ACTIONS_TOKEN
from projects import DOUBLE
from repositories import commit, git, start, write
from strided_kernel import COALESCED, LINES, UNCOALESCED

import opbench
from opbench.report.pr.outcome import ADDED, NEW_FAILURE, OLD_FAILURE, UNMEASURED, VANISHED, Outcome

BACKENDS = """
import os, time, helper
double.register("paused")(lambda x: (time.sleep(helper.PAUSE), x + x)[1])
double.register("scaled")(lambda x: x * helper.FACTOR)
double.register("always_wrong")(lambda x: x * 5)
double.register(helper.NAME)(lambda x: x + x)
assert not any("ghs_" in value for value in os.environ.values()), "the code under test sees the token"
"""


def helper(project, pause=0.001, factor=2, name="old"):
    project.write("helper.py", f"PAUSE, FACTOR, NAME = {pause}, {factor}, {name!r}\n")


def start_repository(project, backends=BACKENDS):
    project.op(backends)
    helper(project)
    project.params(backward=False, threads=1)
    project.write(".gitignore", "results/\ntmp/\n")
    git(project.folder, "init", "--initial-branch=main")
    return commit(project.folder)


def snapshot(folder):
    files = (
        path for path in folder.rglob("*") if path.relative_to(folder).parts[0] not in ("results", "tmp")
    )
    return {path: path.read_bytes() for path in files if path.is_file()}


def found(project, kind):
    return {each.subject for each in Outcome.load(project.results / "latest").of_kind(kind)}


def test_a_change_in_an_imported_file_is_found_reported_and_posted(project, github):
    base = start_repository(project)
    git(project.folder, "switch", "-c", "topic")
    head = commit(project.folder)
    helper(project, pause=0.01, factor=2.01, name="new")
    before, summary = snapshot(project.folder), project.folder / "tmp/step.md"
    env = github.environment | {
        "GITHUB_STEP_SUMMARY": str(summary),
        "COPY": f"https://x:{ACTIONS_TOKEN}@host",
    }
    code, output = project.run("pr", "--base", "main", "--post", "--pr", "7", **env)
    assert code == 1, output
    assert snapshot(project.folder) == before

    run = opbench.load_run(project.results / "latest")
    outcome = Outcome.load(run.path)
    assert (outcome.base_commit, outcome.head_commit, outcome.dirty, run.ok) == (base, head, True, False)
    assert outcome.regressions[0].backend == "paused"
    assert len(outcome.regressions[0].pair_ratios) > 5  # measured again in fresh workers
    kinds = (NEW_FAILURE, OLD_FAILURE, VANISHED, ADDED)
    names = ("scaled", "always_wrong", "old", "new")
    assert [found(project, kind) for kind in kinds] == [{f"double / {name}"} for name in names]
    assert "ok" not in set(run.timings.query("backend == 'scaled'")["status"])

    (posted,) = github.comments
    first_line = (run.path / "summary.md").read_text().partition("\n")[0]
    assert all(first_line in text and "?raw=true" in text for text in (posted["body"], summary.read_text()))
    assert int(ElementTree.parse(run.path / "junit.xml").getroot().get("failures")) >= 2
    written = b"".join(path.read_bytes() for path in run.path.rglob("*") if path.is_file())
    assert ACTIONS_TOKEN not in output + written.decode(errors="replace")


@pytest.mark.slow
def test_an_op_of_one_side_passes_and_a_failed_post_loses_nothing(project, github):
    start_repository(project, "double.register('mine')(lambda x: x + x)")
    source = (project.folder / "kernels.py").read_text()
    project.write("kernels.py", source.replace("double", "twice"))
    github.fail("POST .*/comments", 403, "Resource not accessible by integration")
    code, output = project.run("pr", "--post", "--pr", "7", **github.environment)
    assert (code, "opbench post" in output, github.comments) == (2, True, []), output
    assert (found(project, VANISHED), found(project, ADDED)) == ({"double"}, {"twice"})
    assert project.run("post", "--pr", "7", **github.environment)[0] == 0
    assert "Passed" in github.comments[0]["body"]


IN_A_PACKAGE = """
from opbench.jit import CppKernel
from .sizes import FACTOR
double.register("mine")(lambda x: x * FACTOR)
source = "#include <factor.tpp>\\nvoid factor(int* out) { *out = FACTOR; }"
kernel, factor = CppKernel(source, "factor", "int* out", flags=["-isystem", "package"]), torch.tensor(0).int()
kernel(factor)
double.register("compiled")(lambda x: x * factor.item())
"""


@pytest.mark.slow
def test_a_file_in_a_package_imports_and_compiles_from_its_own_side(project):
    (project.folder / "package").mkdir()
    project.write("package/__init__.py", "")
    project.write("package/sizes.py", "FACTOR = 2")
    project.write("package/factor.tpp", "#define FACTOR 2")
    project.write("package/op.py", DOUBLE + IN_A_PACKAGE)
    start_repository(project, "")
    project.params(ops="package/op.py", backward=False, threads=1)
    commit(project.folder)
    project.write("package/sizes.py", "FACTOR = 2.5")
    project.write("package/factor.tpp", "#define FACTOR 3")
    code, output = project.run("pr")
    assert (code, found(project, NEW_FAILURE)) == (1, {"double / mine", "double / compiled"}), output


@pytest.mark.slow
def test_an_op_that_no_longer_loads_is_a_new_failure_and_one_that_loads_again_is_new(project):
    mistakes = {"raises": "raise ImportError('no such module')", "crashes": "import os; os.abort()"}
    sound = {f"{name}.py": DOUBLE.replace("double", name) for name in (*mistakes, "mended")}
    sound["mended.py"] += "mended.register('mine')(lambda x: x + x)"
    project.params(ops=list(sound), backward=False, threads=1)
    start(project.folder, sound | {"mended.py": mistakes["crashes"]})
    write(project.folder, sound | {f"{name}.py": mistake for name, mistake in mistakes.items()})
    code, output = project.run("pr")
    assert (code, found(project, NEW_FAILURE)) == (1, set(mistakes)), output
    assert found(project, ADDED) == {"mended"}


MORE = """
def sized(dtype, device, n=8{variant}):
    {factory}

@opbench.op(inputs=sized, dtypes=[{dtypes}], variants={variants})
def other(x, pause):
    time.sleep(pause)
    return x + 1
"""

SPARED = """
from opbench.jit.emulator.session import OverBudget

@double.register("spared")
def spared(x):
    if x.numel() > {most}:
        raise OverBudget("over the emulation budget")
    return x + x
"""


@pytest.mark.slow
def test_what_the_base_cannot_excuse_or_be_compared_with(project):
    first = {"variant": "", "factory": "return torch.randn(n, dtype=dtype), 0", "variants": {}}
    first["dtypes"] = "torch.float32, torch.float64"
    lost = MORE.replace("other", "lost").replace("sized", "lost_inputs")
    backend = "import os, time\ndouble.register('worse')(lambda x: {})\n"
    start_repository(project, backend.format("x * 2.01") + (MORE + lost + SPARED).format(**first, most=10**9))
    slow_variant = {"variant": ", slow=False", "factory": "return torch.randn(n, dtype=dtype), 0.002 * slow"}
    project.op(
        backend.format("1 / 0")
        + "double.register_lazy('unbuilt', lambda: opbench.jit.CppKernel('void f(){1}', 'f', '').build())\n"
        + "double.register('untimely')(lambda x: 1 / 0 if len(x) == 13 else x + x)\n"
        + "double.register_lazy('absent', lambda: __import__('no_such_package'))\n"
        + MORE.format(**slow_variant, dtypes="torch.float32", variants={"slow": [False, True]})
        + SPARED.format(most=1000)
        + lost.format(**first | {"factory": "raise ValueError('no')"})
    )
    only_timed = {"shapes": {"double": {"rows": 13}}, "check_shapes": {"double": []}}
    project.params(backward=False, threads=1, variants={"other": {"slow": [True]}}, **only_timed)
    code, output = project.run("pr")
    assert code == 1, output
    failed = {"double / worse", "double / unbuilt", "double / untimely", "lost / pytorch"}
    assert found(project, NEW_FAILURE) == failed
    summary = (project.results / "latest/summary.md").read_text()
    assert "opbench bench kernels.py:double --backend untimely" in summary
    assert "1 new backend never ran" in output
    assert "expected" in next(
        line for line in output.splitlines() if "double / unbuilt" in line
    )  # the compiler's word
    assert found(project, VANISHED) == {"other"}  # its float64, and no row that a budget skipped
    unmeasured = Outcome.load(project.results / "latest").of_kind(UNMEASURED)
    assert "not checked: over the emulation budget" in [each.reason for each in unmeasured]
    assert [row.op for row in Outcome.load(project.results / "latest").head_only] == ["other"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_comparison_says_so_and_leaves_no_process(project, number):
    start_repository(project, "double.register('mine')(lambda x: x + x)")
    hang = f"(open({str(project.folder / 'tmp/began')!r}, 'w'), time.sleep(999))"
    project.op(f"import time\ndouble.register('mine')(lambda x: {hang})")
    process = project.start("pr")
    project.wait_for((project.folder / "tmp/began").exists)
    os.kill(process.pid, number)
    process.communicate(timeout=120)
    project.wait_for(lambda: not project.survivors(), 60)
    (folder,) = project.runs()
    assert not opbench.load_run(folder).ok
    assert "Incomplete" in (folder / "summary.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--threshold", "fast"], "such as 5%"),
        (["--pr", "7"], "goes with --post"),
        ([], "repository"),
    ],
)
def test_bad_usage(project, arguments, words):
    project.params()
    code, output = project.run("pr", *arguments, GIT_CEILING_DIRECTORIES=str(project.folder.parent))
    assert (code, words in output, "Traceback" in output) == (2, True, False), output


@pytest.mark.slow
def test_a_new_refusal_fails_a_pull_request_and_a_resumed_run_only_if_strict(project):
    guarded = "@double.register('mine')\ndef mine(x):\n    assert x.shape[1] != {}\n    return x + x\n"
    start_repository(project, guarded.format(-1))
    project.op(guarded.format(1))
    for words, expected in ((["--threshold", "900%"], 0), (["--strict"], 1)):
        code, output = project.run("pr", *words)
        assert (code, "1 new refusal" in output, "refuses cols=1" in output) == (expected, True, True), output
    assert Outcome.load(project.results / "latest").command.endswith("--strict")
    for words in (["params.yaml", "--strict"], ["--resume", "results/latest"]):
        code, output = project.run("run", *words)
        assert (code, "1 refusal, failing under strict" in output) == (1, True), output


@pytest.mark.slow
def test_with_no_gpu_the_comment_says_that_a_kernel_is_now_uncoalesced_with_a_plot(project, github):
    start_repository(project)
    project.write("params.yaml", "ops: kernels.py\nbudget: 0.02\nbackward: false")
    project.write("kernels.py", COALESCED)
    commit(project.folder)
    project.write("kernels.py", UNCOALESCED)
    arguments = ("--threshold", "900%", "--post", "--pr", "7")
    code, output = project.run("pr", *arguments, CUDA_VISIBLE_DEVICES="", **github.environment)
    assert code == 0, output
    body = github.comments[0]["body"]
    assert "GPU counts worse in 1 backend" in body.splitlines()[1]
    assert "uncoalesced" in body and "sector efficiency 100% to 12%" in body
    assert any(line in body for line in LINES)
    assert all(re.search(rf"!\[double / triton, {name}.*\?raw=true\)", body) for name in ("counts", "source"))
    assert "uncoalesced" in (project.results / "latest/junit.xml").read_text()

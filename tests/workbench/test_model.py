"""From a model to a report and a tuning table: the params key, the command, the manual and the notebook."""

import json
import re
from pathlib import Path

import nbformat
import pytest

import opbench
from opbench.errors import UsageError
from opbench.params import bundled, loader, resolving, user_notebooks
from opbench.report import savings
from opbench.targets.calls import DoesNotFit
from opbench.workbench import model_notebook

MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()


def resolved(call, more=""):
    text = f"ops: rmsnorm\ndevice: cpu\nbackends: cpp\n{more}\ncalls:\n  rmsnorm:\n    - {call}\n"
    return resolving.resolve(loader.parse(text, "p.yaml"), Path.cwd())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("{count: 0}", "calls.rmsnorm.count: expected a count from 1 up"),
        ("{cuont: 3}", "did you mean 'count'"),
        ("{shape: {row: 3}}", "did you mean 'rows'"),
        ("{shape: {rows: [1, 2]}}", "expected a whole number"),
        ("{variant: {float32_weight: maybe}}", "unknown value"),
        ("{direction: sideways}", "unknown direction"),
        ("{arguments: {wieght: {offset: 1}}}", "did you mean 'weight'"),
        ("{arguments: {x: {stride: [-1, 1]}}}", "negative"),
        ("{arguments: {x: {size: [8, 256], stride: [1]}}}", "expected 2 strides"),
        ("{arguments: {x: {shares: weight}}}", "unknown tensor"),
        ("{arguments: {eps: [1]}}", "one by one"),
        ("7", "expected values by key"),
    ],
)
def test_a_bad_call_is_refused_with_its_line(call, message):
    with pytest.raises(UsageError, match=f"p.yaml, line 7: .*{message}"):
        resolved(call)


def test_a_size_that_the_factory_cannot_give_is_an_error():
    config = resolved("{arguments: {x: {size: [3, 3]}}}")
    with pytest.raises(DoesNotFit, match=r"the input factory gives \[8, 256\]"):
        config.planned("timings", *config.targets)[0].case.make_inputs(opbench.ops.rmsnorm, 0)


def test_calls_are_timed_in_place_of_the_default_shape_and_checked():
    call = "{shape: {rows: 3}, dtype: bf16, arguments: {eps: 1e-5}}"

    def rows(table, more=""):
        config = resolved(call, more)
        return [
            (key["shape"], key["variant"].partition(" with ")[2])
            for key in config.keys(table, *config.targets)
        ]

    own = ("rows=3 cols=256", "eps=1e-05")
    assert rows("timings") == [own]
    assert rows("timings", "dtypes: bf16\nshapes: {rmsnorm: {rows: 5}}") == [("rows=5 cols=256", ""), own]
    assert own in rows("checks")
    assert own not in rows("checks", "check_shapes: {rmsnorm: []}")


def test_the_manuals_params_resolve_and_survive_run_json():
    (text,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.S)
    calls = resolving.resolve(loader.parse(text, "manual"), Path.cwd()).params["calls"]
    again = loader.RawParams("run.json", json.loads(json.dumps({"ops": list(calls), "calls": calls})))
    assert resolving.resolve(again, Path.cwd()).params["calls"] == calls
    assert calls["rmsnorm"][0]["arguments"]["eps"] == 1e-5


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.S)), {})
    assert resolving.load("model.yaml").params["ops"] == ["rmsnorm", "rope", "silu_and_mul"]


def test_the_notebook_is_clean_and_checks_its_parameters(tmp_path):
    cells = nbformat.read(bundled.notebook("model"), 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    values = {}
    exec(cells[1].source, values)
    values |= {"folder": tmp_path, "backends": "CPP", "dtype": "bf16"}
    given = model_notebook.Settings.of(values)
    assert set(vars(given)) == set(user_notebooks.declared_parameters(bundled.notebook("model")))
    assert (given.backends, given.dtype) == (["cpp", "pytorch"], "bfloat16")
    with pytest.raises(UsageError, match="new_tokens: expected a number from 1 up"):
        model_notebook.Settings.of(values | {"new_tokens": 0})


@pytest.mark.slow
def test_a_script_with_its_own_op_goes_to_a_report_and_a_tuning_table(project):
    project.op("""
        import time
        double.register("slow")(lambda x: (time.sleep(0.003), x + x)[1])
        double.register("careless")(lambda x: x + x if x.ndim < 3 else x * 3)
    """)
    project.write(
        "train.py",
        """
        import sys, torch
        from kernels import double
        for _ in range(int(sys.argv[2])):
            double(torch.ones(5, 3, 16).transpose(0, 1))
        """,
    )
    code, output = project.run("capture", "train.py", "-o", "params/model.yaml", "--", "--steps", "7")
    assert (code, "Captured 7 calls" in output) == (0, True), output
    with (project.folder / "params/model.yaml").open("a") as file:
        file.write("budget: 0.2\n")
    code, output = project.run("run", "params/model.yaml")
    assert (code, "The model's 7 calls" in output) == (1, True), output
    run = opbench.load_run(project.results / "latest")
    wrong = run.checks[run.checks["status"] == "wrong"]
    assert wrong[["backend", "variant"]].values.tolist() == [["careless", "default with x 3-d strided"]]
    assert "run the params file again" in wrong["reproduce"].item()
    lines = savings.of_run(run).frame.set_index(["op", "backend"])
    assert lines.loc[("double", "careless"), "reason"] == "not ranked: it failed validation"
    assert lines.loc[("double", "slow"), "time_us"] > 7 * 2000
    assert project.run("tune")[0] == 0
    (entry,) = json.loads((project.folder / "tuning.json").read_text())["entries"]
    assert (entry["bucket"], entry["descriptor"]["backend"]) == ("float32[16x16 strided]", "pytorch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "arguments", "expected", "message"),
    [
        ("pass", [], 1, "no op was called"),
        ("1 / 0", [], 1, "ZeroDivisionError"),
        ("raise SystemExit(3)", [], 1, "nothing was written"),
        ("import opbench; opbench.op()(abs)(1)", [], 1, "it has no input factory"),
        ("pass", ["--tokens", "3"], 2, "put -- before"),
        ("pass", ["-o", "script.py"], 2, "will not overwrite"),
    ],
)
def test_a_capture_that_fails_writes_nothing(project, script, arguments, expected, message):
    project.write("script.py", script)
    code, output = project.run("capture", "script.py", *arguments)
    assert (code, message in output) == (expected, True), output
    assert not (project.folder / "model.yaml").exists()


@pytest.mark.slow
def test_a_model_from_a_folder(project):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=2, vocab_size=64, **sizes)
    transformers.Qwen2ForCausalLM(config).save_pretrained(project.folder / "tiny")
    code, output = project.run(
        "capture", "tiny", "--batch", "2", "--tokens", "5", "--new-tokens", "3", "-d", "bf16"
    )
    assert code == 0, output
    calls = resolving.load(project.folder / "model.yaml").params["calls"]["silu_and_mul"]
    assert [(call["count"], call["shape"]["rows"], call["dtype"]) for call in calls] == [
        (2, 10, "bfloat16"),
        (4, 2, "bfloat16"),
    ]
    code, output = project.run("capture", "./absent")
    assert (code, "cannot load the model" in output) == (2, True), output


@pytest.mark.slow
@pytest.mark.special("it downloads a model of 270 MB")
def test_smollm2_gives_the_same_tokens_after_the_swap(project):
    pytest.importorskip("transformers")
    options = ["-p", "backends", "cpp", "-p", "device", "cpu", "-p", "seconds", "1", "-p", "budget", "50ms"]
    code, output = project.run(bundled.notebook("model"), "out.ipynb", *options, module="papermill")
    assert code == 0, output
    cells = [
        cell for cell in nbformat.read(project.folder / "out.ipynb", 4).cells if cell.cell_type == "code"
    ]
    assert all(cell.execution_count for cell in cells)
    printed = "".join(each.get("text", "") for cell in cells for each in cell.outputs)
    assert "The model's 3,872 calls" in printed
    assert "32 of 32 greedy tokens agree" in printed

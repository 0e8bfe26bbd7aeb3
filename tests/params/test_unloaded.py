"""Params that name an op file that does not load."""

import pickle

import pytest
from projects import DOUBLE

from opbench.batch import driver
from opbench.errors import LoadError, UsageError
from opbench.params import plan, resolving
from opbench.store import environment


@pytest.fixture
def load(project):
    project.write("broken.py", "1 / 0  # it would define rope2, with the backend cpp2")

    def load(ops=("broken.py", "rope"), **more):
        return resolving.load(project.params(ops=ops, **more), survives=(LoadError,))

    return load


def test_other_keys_may_name_its_ops_and_backends(load):
    config = load(
        shapes={"rope2": "n=1", "rope": {"seq": 1}},
        variants={"broken": {"a": 1}},
        calls={"unheard_of": [{"count": 1}]},
        backends=["cpp2", "pytorch"],
        on_cpu={"leave_out": ["theirs"]},
    )
    assert (list(config.params["shapes"]), config.params["backends"]) == (["rope"], ["pytorch"])
    made = plan.make_plan(pickle.loads(pickle.dumps(config)))  # as Slurm's planning job gets it
    assert made.meta["failed_ops"]["broken"]["line"] == "broken.py:1"
    assert len(made.keys["validation-broken"]) == 1


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"shapes": {"ropee": {"seq": 1}}}, "did you mean 'rope'"),
        ({"shapes": {"sek": 1}}, "unknown dimension"),
        ({"backends": ["pytorh"]}, "did you mean 'pytorch'"),
        ({"ops": ["absent.py", "rope"]}, "no such file"),
        ({"ops": ["absent:op", "rope"]}, "No module named"),
        ({"ops": ["broken.py"]}, "broken.py, line 1: ZeroDivisionError"),
    ],
)
def test_mistakes_and_a_run_in_which_nothing_loads_are_still_usage_errors(load, params, words):
    with pytest.raises(UsageError, match=words):
        load(**params)


@pytest.mark.slow
def test_its_entries_are_no_change_of_params(load, project):
    def meta(**more):
        config = load(shapes={"double": {"rows": 1}}, profile={"shapes": {"double": {"rows": 2}}}, **more)
        return plan.make_plan(config).meta | {"params": config.params}

    today, reseeded = meta(), meta(seed=1)
    project.write("broken.py", DOUBLE)
    mended = meta()
    assert environment.differences(mended, today) == environment.differences(today, mended) == []
    assert [each.name for each in environment.differences(mended, reseeded)] == ["seed"]


def test_an_import_that_a_scheduler_ends_is_no_failure_of_the_op(project):
    project.write("preempted.py", "import signal; signal.raise_signal(signal.SIGTERM)")
    with pytest.raises(UsageError, match="SIGTERM") as caught:
        resolving.load(project.params(ops=["preempted.py", "rope"]), survives=(UsageError,))  # as a job does
    assert not isinstance(caught.value, resolving.NotLoaded)


@pytest.mark.slow
def test_a_dry_run_refuses_a_slow_build_within_the_timeout_and_leaves_no_lock(project):
    build = """
        import time
        from torch.utils import cpp_extension

        cpp_extension._write_ninja_file_and_build_library = lambda **_: (open(MARK, "w"), time.sleep(600))
        cpp_extension.load("slow", [__file__], build_directory=FOLDER, with_cuda=False)
    """
    mark = project.folder / "building"
    project.write("slow.py", build.replace("MARK", repr(str(mark))).replace("FOLDER", repr(str(mark.parent))))
    with pytest.raises(UsageError, match=r"line 5\): no answer within 6 s .*raise `timeout`"):
        driver.describe(project.params(ops=["rope", "slow.py"], timeout=6))
    assert mark.exists() and not (project.folder / "lock").exists()

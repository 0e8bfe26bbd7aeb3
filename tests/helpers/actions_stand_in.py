"""Runs workflow files as GitHub Actions does: `run` steps with bash, and stand-ins for the `uses` steps."""

import collections
import itertools
import json
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from github_stand_in import ACTIONS_TOKEN, FORK_TOKEN, REPOSITORY

OWNER = REPOSITORY.partition("/")[0]
# Of each action, the first major version that runs on Node 24.
OLDEST = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "download-artifact": 7}
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
GIT += ["-c", "protocol.file.allow=always"]


def git(folder, *words):
    done = subprocess.run([*GIT, *map(str, words)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def evaluate(expression, contexts, status="success"):
    """An expression's value. A property that is missing is empty."""

    def look_up(path):
        value = contexts
        for name in path.split("."):
            value = value.get(name, "") if value else ""
        return value

    def as_python(found):
        word = found[0]
        if word[0].isalpha() and word not in functions:
            assert word.partition(".")[0] in contexts, word
            return f"look_up({word!r})"
        return {"&&": " and ", "||": " or ", "!": " not "}.get(word, word)

    functions = {
        "always": lambda: True,
        "cancelled": lambda: status == "cancelled",
        "success": lambda: status == "success",
        "contains": lambda whole, part: part in whole,
        "fromJSON": json.loads,
    }
    code = re.sub(r"'[^']*'|&&|\|\||!=|!|[A-Za-z][\w.-]*", as_python, expression)
    return eval(code.strip(), functions | {"look_up": look_up})


def expand(value, contexts):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(evaluate(found[1], contexts)), str(value))


def is_due(step, contexts, status):
    condition = step.get("if", "success()").removeprefix("${{").removesuffix("}}")
    if not re.search(r"\b(always|cancelled|success)\(", condition):
        condition = f"success() && ({condition})"
    return evaluate(condition, contexts, status)


@dataclass
class Job:
    name: str
    github: dict  # the context
    workspace: Path
    temp: Path
    env: dict
    result: str = "success"
    log: str = ""
    failed_step: str = ""
    outputs: dict = field(default_factory=dict)


class Actions:
    """The Actions of the bare repository `origin`. `python` is the folder that setup-python puts on PATH."""

    def __init__(self, folder, github, env, python, is_server=False):
        self.folder, self.github, self.python, self.is_server = folder, github, python, is_server
        self.env = {
            name: value for name, value in env.items() if not name.startswith(("GITHUB_", "PYTHONPATH"))
        }
        self.origin, self.variables, self._ids = folder / "origin.git", {}, itertools.count(100)
        git(folder, "init", "--bare", "--initial-branch=main", self.origin)
        github.pulls.clear()

    def push(self, clone, number, owner=OWNER, cancel_at=None):
        """Push the clone's branch to a pull request. Returns the jobs that this starts, by name."""
        branch, head = git(clone, "branch", "--show-current"), git(clone, "rev-parse", "HEAD")
        git(clone, "push", "--force", self.origin, f"HEAD:refs/pull/{number}/head")
        if owner == OWNER:
            git(clone, "push", "--force", self.origin, branch)
        base, ref = git(self.origin, "rev-parse", "main"), f"refs/pull/{number}/merge"
        tree = git(self.origin, "merge-tree", "--write-tree", base, head)
        git(
            self.origin,
            "update-ref",
            ref,
            git(self.origin, "commit-tree", tree, "-p", base, "-p", head, "-m", "M"),
        )
        pull = self.github.pull(number, owner, branch, head) | {"base": {"ref": "main", "sha": base}}
        self.github.pulls[:] = [pull, *(each for each in self.github.pulls if each["number"] != number)]
        jobs = {}
        for workflow in self._listening("pull_request", ref):
            run = next(self._ids)
            own = self._run(workflow, run, ref, {"pull_request": pull}, owner != OWNER, cancel_at)
            results = {job.result for job in own.values()}
            finished = {
                "id": run,
                "event": "pull_request",
                "conclusion": next(each for each in ("cancelled", "failure", "success") if each in results),
                "head_repository": pull["head"]["repo"] | {"owner": {"login": owner}},
                "head_branch": branch,
                "head_sha": head,
                "pull_requests": [pull] if owner == OWNER else [],
            }
            jobs |= own
            for later in self._listening("workflow_run", "refs/heads/main"):
                if workflow["name"] in later[True]["workflow_run"]["workflows"]:
                    jobs |= self._run(later, next(self._ids), "refs/heads/main", {"workflow_run": finished})
        return jobs

    def merge(self, number):
        git(self.origin, "update-ref", "refs/heads/main", f"refs/pull/{number}/merge")
        self.github.pulls[:] = [each for each in self.github.pulls if each["number"] != number]

    def night(self):
        (workflow,) = self._listening("schedule", "refs/heads/main")
        return self._run(workflow, next(self._ids), "refs/heads/main", {})

    def _listening(self, event, ref):
        names = git(self.origin, "ls-tree", "--name-only", ref, ".github/workflows/").splitlines()
        workflows = [yaml.safe_load(git(self.origin, "show", f"{ref}:{name}")) for name in names]
        return [workflow for workflow in workflows if event in workflow[True]]  # YAML 1.1 reads `on` so

    def _run(self, workflow, run, ref, event, is_fork=False, cancel_at=None):
        jobs, self.github.artifacts[run] = {}, {}
        github = {"repository": REPOSITORY, "ref": ref, "run_id": run}
        github["event"] = event | {"repository": {"default_branch": "main"}}
        for name, definition in workflow["jobs"].items():
            permissions = definition.get("permissions", workflow.get("permissions", {}))
            can_write = (
                not is_fork and permissions.get("pull-requests") == permissions.get("contents") == "write"
            )
            contexts = {"github": github | {"token": ACTIONS_TOKEN if can_write else FORK_TOKEN}}
            needed = jobs.get(definition.get("needs"))
            contexts |= {"vars": self.variables, "needs": {needed.name: vars(needed)} if needed else {}}
            if is_due(definition, contexts, needed.result if needed else "success"):
                jobs[name] = self._job(name, definition, contexts, cancel_at)
        return jobs

    def _job(self, name, definition, contexts, cancel_at):
        github = contexts["github"]
        folder = self.folder / f"run {github['run_id']}" / name
        job = Job(name, github, folder / "workspace", folder / "temp", self.env | self.github.environment)
        job.workspace.mkdir(parents=True)
        job.temp.mkdir()
        (folder / "event.json").write_text(json.dumps(github["event"]))
        del job.env["GITHUB_TOKEN"]  # a step has it only if it asks
        job.env |= {"GITHUB_REF": github["ref"], "GITHUB_RUN_ID": str(github["run_id"])}
        job.env |= {"GITHUB_EVENT_PATH": str(folder / "event.json"), "RUNNER_TEMP": str(job.temp)}
        job.env["GITHUB_BASE_REF"] = "main" if "pull_request" in github["event"] else ""
        contexts |= {"runner": {"temp": str(job.temp)}, "env": {}, "steps": {}}
        for step in definition["steps"]:
            title = step.get("name") or step.get("uses") or step["run"]
            if cancel_at and cancel_at in title and name == "compare":
                job.result = "cancelled"
            if is_due(step, contexts, job.result):
                job.log += f"## {title}\n"
                succeeded = (self._bash if "run" in step else self._use)(job, step, contexts)
                if not succeeded and not step.get("continue-on-error") and job.result == "success":
                    job.result, job.failed_step = "failure", title
        job.outputs = {key: expand(value, contexts) for key, value in definition.get("outputs", {}).items()}
        return job

    def _bash(self, job, step, contexts):
        files = {name: job.temp.parent / name for name in ("ENV", "OUTPUT", "PATH", "STEP_SUMMARY")}
        for file in files.values():
            file.write_text("")
        env = job.env | contexts["env"] | {f"GITHUB_{name}": str(file) for name, file in files.items()}
        env |= {name: expand(value, contexts) for name, value in step.get("env", {}).items()}
        command = ["bash", "-e", "-c", expand(step["run"], contexts)]
        done = subprocess.run(command, cwd=job.workspace, env=env, capture_output=True, text=True)
        job.log += done.stdout + done.stderr
        lines = {name: file.read_text().splitlines() for name, file in files.items()}
        contexts["env"] |= dict(line.split("=", 1) for line in lines["ENV"])
        contexts["steps"][step.get("id")] = {"outputs": dict(line.split("=", 1) for line in lines["OUTPUT"])}
        job.env["PATH"] = ":".join([*reversed(lines["PATH"]), job.env["PATH"]])
        return done.returncode == 0

    def _use(self, job, step, contexts):
        action, version = re.fullmatch(r"actions/([\w-]+)@v(\d+)", step["uses"]).groups()
        is_old_protocol = self.is_server and "artifact" in action
        assert version == "3" if is_old_protocol else int(version) >= OLDEST[action], step["uses"]
        inputs = {name: expand(value, contexts) for name, value in step.get("with", {}).items()}
        return getattr(self, f"_{action.replace('-', '_')}")(job, collections.defaultdict(str, inputs))

    def _checkout(self, job, inputs):
        ref, depth = inputs["ref"] or job.github["ref"], inputs["fetch-depth"] or "1"
        shallow = [] if depth == "0" else [f"--depth={depth}"]
        branches = [] if shallow else ["+refs/heads/*:refs/remotes/origin/*"]
        git(job.workspace, "init")
        git(job.workspace, "remote", "add", "origin", f"{self.github.url}/{REPOSITORY}")
        git(job.workspace, "fetch", *shallow, self.origin.as_uri(), f"+{ref}:refs/remotes/wanted", *branches)
        git(job.workspace, "checkout", "--detach", "refs/remotes/wanted")
        if inputs["submodules"]:
            git(job.workspace, "submodule", "update", "--init", "--recursive", *shallow)
        assert inputs["persist-credentials"] == "False", "the token would stay where any step can read it"
        return True

    def _setup_python(self, job, inputs):
        job.env["PATH"] = f"{self.python}:{job.env['PATH']}"
        return True

    def _upload_artifact(self, job, inputs):
        root = Path(inputs["path"])
        files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        if shown := {name: data for name, data in files.items() if "/." not in f"/{name}"}:
            self.github.artifacts[job.github["run_id"]][inputs["name"]] = shown
        return True  # with no files, it only warns

    def _download_artifact(self, job, inputs):
        can_reach_others = inputs["github-token"] and not self.is_server
        run = int(inputs["run-id"]) if can_reach_others else job.github["run_id"]
        files = self.github.artifacts[run].get(inputs["name"], {})
        for name, data in files.items():
            (path := Path(inputs["path"], name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return bool(files)

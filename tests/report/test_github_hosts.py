"""The choice of the host that gets the token. Nothing here sends a request."""

import os
import shlex

import pytest

from opbench.errors import UsageError
from opbench.report.github.destination import Destination

NAME, HOST = "team/kernels", "git.example.invalid"
CLOUD = "https://api.github.com", "https://github.com"
TENANT = "https://api.acme.ghe.com", "https://acme.ghe.com"
SERVER = f"https://{HOST}/api/v3", f"https://{HOST}"
ON_CLOUD, ON_SERVER = f"git@github.com:{NAME}.git", f"git@{HOST}:{NAME}.git"
ON_GITLAB = f"https://name:secret@gitlab.example.invalid/{NAME}.git"
WEB, API = f"GITHUB_SERVER_URL={SERVER[1]}", f"GITHUB_API_URL={SERVER[0]}"
LOCAL = "http://127.0.0.1:8080"


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Both kinds of token are set, unless the settings empty one. ssh knows two aliases."""
    answers = f"work) echo hostname ssh.github.com;; corp) echo hostname {HOST};;"
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nfor host; do :; done\ncase "$host" in {answers} esac\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def choose(remote, repo, settings):
        for setting in shlex.split(f"GH_TOKEN=plain GH_ENTERPRISE_TOKEN=enterprise {settings}"):
            monkeypatch.setenv(*setting.split("=", 1))
        return Destination.from_environment(repo, 7, remote)

    return choose


@pytest.mark.parametrize(
    ("remote", "repo", "settings", "addresses", "token"),
    [
        (ON_CLOUD, None, "", CLOUD, "plain"),
        (f"https://name:secret@GitHub.com/{NAME}/", None, "", CLOUD, "plain"),
        (f"ssh://git@ssh.github.com:443/{NAME}.git", None, "", CLOUD, "plain"),
        (f"git+ssh://git@www.github.com/{NAME}", None, "", CLOUD, "plain"),
        (f"github.com:/{NAME}", None, "", CLOUD, "plain"),
        (f"work:{NAME}.git", None, "", CLOUD, "plain"),
        ("git@github.com:me/fork.git", NAME, "", CLOUD, "plain"),
        ("../a/folder:with/colon", NAME, "", CLOUD, "plain"),
        (ON_GITLAB, f"github.com/{NAME}", "", CLOUD, "plain"),
        (f"acme@acme.ghe.com:{NAME}.git", NAME, "", TENANT, "plain"),
        ("", NAME, f"GITHUB_API_URL={TENANT[0]}", TENANT, "plain"),
        (ON_CLOUD, None, f"GITHUB_API_URL={LOCAL}", (LOCAL, CLOUD[1]), "plain"),
        ("", NAME, f"GITHUB_API_URL={LOCAL} GITHUB_SERVER_URL={CLOUD[1]}", (LOCAL, CLOUD[1]), "plain"),
        ("", NAME, f"GH_HOST={HOST}", SERVER, "enterprise"),
        ("", NAME, WEB, SERVER, "enterprise"),
        ("", NAME, API, SERVER, "enterprise"),
        ("", f"https://{HOST}/{NAME}.git", "", SERVER, "enterprise"),
        (ON_SERVER, None, f"GH_HOST={HOST}", SERVER, "enterprise"),
        (f"ssh://git@corp:2222/{NAME}", None, f"GH_HOST={HOST}", SERVER, "enterprise"),
        (ON_SERVER, NAME, f"{WEB} {API} GH_ENTERPRISE_TOKEN=", SERVER, "plain"),
        (ON_SERVER, None, f"{WEB} GH_ENTERPRISE_TOKEN= GITHUB_TOKEN=job", SERVER, "job"),
        (ON_GITLAB, None, f"{WEB} {API} GITHUB_REPOSITORY={NAME}", SERVER, "enterprise"),
    ],
)
def test_the_token_is_for_the_repositorys_host(choose, remote, repo, settings, addresses, token):
    where = choose(remote, repo, settings)
    assert (where.api, where.server, where.repository, where.token) == (*addresses, NAME, token)
    assert choose(remote, where.full_name, settings) == where  # as in the command to post again


@pytest.mark.parametrize(
    ("remote", "repo", "settings", "cause"),
    [
        (ON_SERVER, NAME, "", f"set GH_HOST={HOST}"),
        (ON_SERVER, None, f"GITHUB_REPOSITORY={NAME}", f"set GH_HOST={HOST}"),
        (ON_GITLAB, NAME, "", "may not be GitHub"),
        (f"https://{HOST}/github.com/{NAME}", None, "", "may not be GitHub"),
        (f"https://github.com@{HOST}/{NAME}", NAME, "", "may not be GitHub"),
        (f"https://github.com.{HOST}/{NAME}", NAME, "", "may not be GitHub"),
        (ON_GITLAB, None, f"GH_HOST={HOST}", "remote is on gitlab.example.invalid, but GH_HOST"),
        (ON_SERVER, NAME, f"GITHUB_API_URL={LOCAL}", f"remote is on {HOST}"),
        (ON_CLOUD, None, API, "remote is on github.com, but GITHUB_API_URL"),
        (ON_SERVER, NAME, f"GITHUB_SERVER_URL={CLOUD[1]}", f"remote is on {HOST}"),
        ("", NAME, f"{WEB} GITHUB_API_URL={CLOUD[0]}", "GITHUB_API_URL names github.com"),
        ("", f"github.com/{NAME}", f"GH_HOST={HOST}", "--repo names github.com"),
        (ON_SERVER, None, f"GH_HOST={HOST} GH_ENTERPRISE_TOKEN=", "GH_TOKEN is for other hosts"),
        (ON_CLOUD, None, "GH_TOKEN=", "GH_ENTERPRISE_TOKEN is for other hosts"),
        ("", NAME, f"GH_HOST=http://{HOST}", "plain https address"),
        ("", f"https://name:secret@{HOST}/{NAME}", "", "plain https address"),
        ("", None, "", "no git remote names"),
    ],
)
def test_a_host_in_doubt_is_refused_with_the_cause(choose, remote, repo, settings, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        choose(remote, repo, settings)
    assert "secret" not in str(caught.value)

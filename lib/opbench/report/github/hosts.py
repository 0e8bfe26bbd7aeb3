"""Which server holds the repository, and which token belongs to that server. Nothing here connects."""

import contextlib
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from opbench.errors import UsageError

GITHUB = "github.com"
LOOPBACK = ("localhost", "127.0.0.1", "::1")
TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
ENTERPRISE_TOKEN_VARIABLES = ("GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN")
_SERVER_URL, _API_URL = "GITHUB_SERVER_URL", "GITHUB_API_URL"
_NAME = r"(?!\.\.?(?:/|$))[\w.-]+/(?!\.\.?$)[\w.-]+"


@dataclass(frozen=True)
class Remote:
    """A git remote on another machine. Its URL is not kept, since that may hold a password."""

    host: str
    path: str
    is_ssh: bool

    @classmethod
    def parse(cls, url: str) -> "Remote | None":
        """From a URL or from `[user@]host:path`. None for a local path."""
        if "://" not in url and (short := re.fullmatch(r"((?:[^/@]+@)?(?:\[[^/]+\]|[^/:]+)):/?(.*)", url)):
            url = f"ssh://{short[1]}/{short[2]}"
        try:
            parts = urlsplit(url)
        except ValueError:
            raise UsageError("the git remote's URL cannot be read") from None
        if not parts.hostname or parts.scheme == "file":
            return None
        path = parts.path.strip("/").removesuffix(".git")
        return cls(_main_host(parts.hostname), path, "ssh" in parts.scheme)

    def real_host(self) -> str:
        """The host behind an alias in ssh's configuration."""
        if not self.is_ssh or is_cloud(self.host):
            return self.host
        command = ["ssh", "-G", "-o", "CanonicalizeHostname=no", "--", self.host]  # only prints settings
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired):
            return self.host
        found = re.search(r"^hostname (\S+)$", done.stdout.decode(errors="replace"), re.MULTILINE)
        return _main_host(found[1]) if found else self.host


@dataclass(frozen=True)
class Repository:
    server: str  # the address of its web pages
    api: str
    name: str  # owner/name


def host_of(address: str) -> str:
    """The server's host, from any of its addresses."""
    return _main_host(urlsplit(address).hostname or "")


def is_cloud(host: str) -> bool:
    """Whether GitHub runs this host. Any other is an Enterprise Server, or no GitHub at all."""
    return host == GITHUB or host.endswith(".ghe.com")


def find_repository(given: str | None, remote: Remote | None, variables: Mapping[str, str]) -> Repository:
    """From `--repo`, the environment and the remote. Raises UsageError if they leave the host in doubt."""
    api = read_address(_API_URL, variables[_API_URL]) if variables.get(_API_URL, "").strip() else ""
    if host_of(api) in LOOPBACK:  # for github.com, a proxy or a stand-in on this machine is no other host
        with contextlib.suppress(UsageError):
            found = _on_one_host(given, remote, {**variables, _API_URL: ""})
            if host_of(found.server) == GITHUB:
                return replace(found, api=api)
    return _on_one_host(given, remote, variables)


def _on_one_host(given: str | None, remote: Remote | None, variables: Mapping[str, str]) -> Repository:
    addresses = {
        name: read_address(name, variables[name])
        for name in (_SERVER_URL, _API_URL, "GH_HOST")
        if variables.get(name, "").strip()
    }
    name = given or variables.get("GITHUB_REPOSITORY", "")
    if given and (whole := re.fullmatch(r"((?:https?://)?\w[^/]*)/([^/]+/[^/]+?)(?:\.git)?/?", given)):
        addresses["--repo"], name = read_address("the host in --repo", whole[1]), whole[2]
    if name and not re.fullmatch(_NAME, name, re.ASCII):
        raise UsageError("the repository must be given as OWNER/NAME or HOST/OWNER/NAME")
    if len({host_of(address) for address in addresses.values()}) > 1:
        each = ", ".join(f"{source} names {host_of(address)}" for source, address in addresses.items())
        raise UsageError(f"the token is not sent, since the repository's host is in doubt: {each}")

    is_named_whole = "--repo" in addresses or bool(name and not given and _SERVER_URL in addresses)
    is_another = bool(remote and name and addresses and remote.path.lower() != name.lower())
    if remote and not is_named_whole and not is_another:
        addresses = addresses or {"remote": f"https://{_trusted_host(remote)}"}
        _require_same_host(remote, *next(iter(addresses.items())))
        name = name or remote.path
    if not re.fullmatch(_NAME, name, re.ASCII):
        raise UsageError("no git remote names the repository; name it with --repo [HOST/]OWNER/NAME")

    first = next(iter(addresses.values()), f"https://{GITHUB}")
    host = host_of(first)
    if is_cloud(host):
        return Repository(f"https://{host}", f"https://api.{host}", name)
    server = addresses.get(_SERVER_URL) or first.removesuffix("/api/v3")
    return Repository(server, addresses.get(_API_URL) or f"{server}/api/v3", name)


def find_token(server: str, variables: Mapping[str, str]) -> str:
    """The token for this server. As with `gh`, an Enterprise Server has variables of its own."""
    host = host_of(server)
    names: tuple[str, ...] = TOKEN_VARIABLES if is_cloud(host) else ENTERPRISE_TOKEN_VARIABLES
    if not is_cloud(host) and any(variables.get(name, "").strip() for name in (_SERVER_URL, _API_URL)):
        names += ("GITHUB_TOKEN", "GH_TOKEN")  # as in a job of that server's Actions
    for name in names:
        if token := variables.get(name, "").strip():
            if not re.fullmatch(r"[!-~]+", token):
                raise UsageError(f"{name} holds characters that no token has")
            return token
    others = [name for name in TOKEN_VARIABLES + ENTERPRISE_TOKEN_VARIABLES if name not in names]
    unused = "".join(f"; {name} is for other hosts" for name in others if variables.get(name))
    raise UsageError(
        f"posting to {host} needs a token in {' or '.join(names)}, such as that of `gh auth token`{unused}"
    )


def read_address(source: str, text: str) -> str:
    """An https address, from one or from a bare host. Only this machine may be reached by http."""
    address = (text.strip() if "://" in text else f"https://{text.strip()}").rstrip("/")
    try:
        parts = urlsplit(address)
        is_safe = parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in LOOPBACK)
        is_plain = re.fullmatch(r"[\w:/.\[\]-]+", address, re.ASCII)
        if is_safe and is_plain and parts.hostname and parts.port != 0:
            return address
    except ValueError:
        pass
    raise UsageError(f"{source} must be a host or a plain https address, such as https://{GITHUB}")


def _main_host(host: str) -> str:
    """Without the `api.`, `ssh.` or `www.` of the hosts that GitHub runs."""
    host = host.lower().removesuffix(".")
    found = re.search(r"(?:^|\.)(github\.com|[\w-]+\.ghe\.com)$", host)
    return found[1] if found else host


def _trusted_host(remote: Remote) -> str:
    if is_cloud(host := remote.real_host()):
        return host
    raise UsageError(
        f"the token is not sent, since the git remote is on {host}, which may not be GitHub. If it is an "
        f"Enterprise Server, set GH_HOST={host}. Otherwise name the repository with --repo HOST/OWNER/NAME"
    )


def _require_same_host(remote: Remote, source: str, address: str) -> None:
    if (host := host_of(address)) != remote.host and host != remote.real_host():
        raise UsageError(
            f"the token is not sent, since the git remote is on {remote.host}, but {source} names {host}. "
            f"Unset {source}, or name the repository with --repo {host}/OWNER/NAME"
        )

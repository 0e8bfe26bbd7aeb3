"""GitHub's REST API as its documentation asks: in series, following links, and waiting when told to."""

import email.utils
import http.client
import json
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import urljoin, urlsplit

from opbench import __version__
from opbench.report.github.hosts import LOOPBACK
from opbench.text import printable

ATTEMPTS = 4
LONGEST_WAIT = 600  # seconds, over all requests: after that it is better to post again later
_TIMEOUT = 30
_BETWEEN_WRITES = 1
_UNSPECIFIED_WAIT = 60
_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS = 5
_MOST_PAGES = 1000


class PostError(Exception):
    """A request failed. `status` is 0 when GitHub did not answer. The message never holds the token."""

    def __init__(self, message: str, status: int = 0, *, may_have_happened: bool = False) -> None:
        super().__init__(message)
        self.status, self.may_have_happened = status, may_have_happened


@dataclass(frozen=True)
class _Response:
    status: int
    headers: Message
    body: bytes

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError:
            return None

    @property
    def message(self) -> str:
        data = self.json()
        if not isinstance(data, dict):
            return http.client.responses.get(self.status, "") if self.status else self.body.decode()
        errors = data.get("errors") if isinstance(data.get("errors"), list) else []
        details = [e.get("message") or e.get("code") if isinstance(e, dict) else e for e in errors or []]
        return "; ".join(str(part) for part in (data.get("message"), *details) if part)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Follows no redirect: urllib would turn a POST into a GET, and take the token along to any host."""

    def redirect_request(self, *arguments: Any, **keywords: Any) -> None:
        return None


class Client:
    def __init__(self, api: str, token: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self.api, self.sleep, self._token = api, sleep, token
        # Only loopback may be plain http, in which a proxy would read the token.
        proxies = urllib.request.ProxyHandler({} if urlsplit(api).hostname in LOOPBACK else None)
        self._opener = urllib.request.build_opener(_NoRedirects, proxies)
        self._waited = self._quota_returns_in = 0.0
        self._has_written = False

    def request(self, method: str, path: str, body: Any = None, *, repeatable: bool = True) -> dict[str, Any]:
        """Send a request, with retries. Without `repeatable`, none if it may have been carried out."""
        return self._parsed(self._persist(method, self.api + path, body, repeatable), dict)

    def pages(self, path: str) -> Iterator[dict[str, Any]]:
        """Every item of a listing."""
        url = f"{self.api}{path}{'&' if '?' in path else '?'}per_page=100"
        for _ in range(_MOST_PAGES):
            response = self._persist("GET", url, None, True)
            yield from self._parsed(response, list)
            if not (link := re.search(r'<([^>]*)>;\s*rel="next"', response.headers.get("link", ""))):
                return
            url = urljoin(url, link[1])
        raise PostError(f"{path} has more than {_MOST_PAGES} pages")

    def _parsed(self, response: _Response, kind: type) -> Any:
        if not isinstance(data := response.json(), kind):
            raise PostError(f"{self.api} does not answer as GitHub's API does", response.status)
        return data

    def _persist(self, method: str, url: str, body: Any, repeatable: bool) -> _Response:
        for attempt in range(ATTEMPTS):
            response = self._follow(method, url, body)
            if 200 <= response.status < 300:
                self._quota_returns_in = _until_reset(response.headers)
                return response
            is_unclear = response.status == 0 or response.status >= 500
            if is_unclear and repeatable:
                wait = _seconds(response.headers, "retry-after") or 2**attempt
            else:
                wait = _rate_limit_wait(response, attempt)
            if not wait or attempt == ATTEMPTS - 1:
                break
            self._wait(wait, response.message)
        raise PostError(self._explain(method, url, response), response.status, may_have_happened=is_unclear)

    def _wait(self, seconds: float, cause: str) -> None:
        cause = self._redacted(cause)
        if self._waited + seconds > LONGEST_WAIT:
            raise PostError(f"GitHub asks to wait {seconds:.0f} s more: {cause}", 429)
        print(f"Waiting {seconds:.0f} s for GitHub: {cause}", file=sys.stderr)
        self._waited += seconds
        self.sleep(seconds)

    def _follow(self, method: str, url: str, body: Any) -> _Response:
        if self._quota_returns_in:
            self._wait(self._quota_returns_in, "the rate limit is used up")
            self._quota_returns_in = 0
        if method != "GET":
            if self._has_written:
                self.sleep(_BETWEEN_WRITES)
            self._has_written = True
        for _ in range(_MOST_REDIRECTS):
            response = self._send(method, url, body)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                break
            url = urljoin(url, response.headers["location"])
        return response

    def _send(self, method: str, url: str, body: Any) -> _Response:
        if urlsplit(url)[:2] != urlsplit(self.api)[:2]:
            elsewhere = self._redacted(urlsplit(url).netloc)
            raise PostError(f"{self.api} pointed to {elsewhere}, where the token is not sent")
        headers = {
            "Accept": "application/vnd.github+json",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "User-Agent": f"opbench/{__version__}",
            "X-GitHub-Api-Version": "2022-11-28",
        }
        data = None if body is None else json.dumps(body).encode()
        try:
            try:
                answer = self._opener.open(
                    urllib.request.Request(url, data, headers, method=method), None, _TIMEOUT
                )
            except urllib.error.HTTPError as error:
                answer = error
            with answer:
                return _Response(answer.status, answer.headers, answer.read())
        except (OSError, http.client.HTTPException) as error:
            return _Response(0, Message(), f"no answer ({getattr(error, 'reason', error)})".encode())

    def _explain(self, method: str, url: str, response: _Response) -> str:
        needs = response.headers.get("x-accepted-github-permissions")
        advice = {
            401: "The token is wrong or has expired.",
            403: f"The token needs {needs or 'write access'}; that of a fork's pull request is read-only.",
            404: "Either that does not exist, or the token cannot see it.",
        }.get(0 if _rate_limit_wait(response, 0) else response.status, "")
        outcome = f"{response.status or ''} {response.message}".strip().rstrip(".")
        return self._redacted(f"{method} {urlsplit(url).path}: {outcome}. {advice}").strip()

    def _redacted(self, text: str) -> str:
        return printable(text.replace(self._token, "***"))[:600]


def _rate_limit_wait(response: _Response, attempt: int) -> float:
    """The seconds that a rate limit asks to wait, or 0 if this is none."""
    if response.status not in (403, 429):
        return 0
    if "retry-after" in response.headers:
        return max(1, _seconds(response.headers, "retry-after"))
    if until_reset := _until_reset(response.headers):
        return until_reset
    is_secondary = response.status == 429 or "rate limit" in response.message.lower()
    return _UNSPECIFIED_WAIT * 2**attempt if is_secondary else 0


def _until_reset(headers: Message) -> float:
    """Seconds until a spent quota returns, by the server's clock. 0 if some is left."""
    if headers.get("x-ratelimit-remaining") != "0":
        return 0
    date = email.utils.parsedate_tz(headers.get("date", ""))
    now = email.utils.mktime_tz(date) if date else time.time()
    return max(0, _seconds(headers, "x-ratelimit-reset") - now) + 1


def _seconds(headers: Message, name: str) -> float:
    value = headers.get(name, "").strip()
    return float(value) if value.isdecimal() else 0

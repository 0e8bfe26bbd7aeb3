"""A server on the loopback interface that answers as GitHub's REST documentation says."""

import hashlib
import io
import itertools
import json
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

REPOSITORY = "team/kernels"
ACTIONS_TOKEN, PERSONAL_TOKEN, FORK_TOKEN = "ghs_for_actions", "ghp_for_a_person", "ghs_read_only"
BOT = {"login": "github-actions[bot]", "type": "Bot"}
USERS = {ACTIONS_TOKEN: BOT, FORK_TOKEN: BOT, PERSONAL_TOKEN: {"login": "owner", "type": "User"}}
FORBIDDEN = 403, {"message": "Resource not accessible by integration"}, {}
NOT_FOUND = 404, {"message": "Not Found"}, {}


class GitHub:
    def __init__(self):
        self.comments, self.requests, self.objects, self.refs = [], [], {}, {}
        self.pulls = [self.pull(7, "team", "faster", "a" * 40)]
        self.artifacts = {}  # for each run of a workflow, the files of each name
        self.storage = self  # the server to which downloads are redirected
        self.tokens = []  # that of each request
        self.forbids_force = False
        self._faults, self._ids = [], itertools.count(1)
        self._server = HTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def environment(self):
        places = {"GITHUB_API_URL": self.url, "GITHUB_SERVER_URL": self.url, "no_proxy": "127.0.0.1"}
        return places | {"GITHUB_REPOSITORY": REPOSITORY, "GITHUB_TOKEN": ACTIONS_TOKEN}

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @staticmethod
    def pull(number, owner, branch, sha):
        head = {"ref": branch, "sha": sha, "label": f"{owner}:{branch}"}
        return {"number": number, "head": head | {"repo": {"full_name": f"{owner}/kernels"}}}

    def comment(self, body, user, number=7):
        identity = next(self._ids)
        made = {"id": identity, "body": body, "user": user, "number": number}
        self.comments.append(made | {"html_url": f"{self.url}/pull/{number}#issuecomment-{identity}"})
        return self.comments[-1]

    def fail(self, request, status, message="", headers=None, times=1, after_doing_it=False):
        """Answer so to the next requests whose "METHOD path" matches."""
        self._faults += [(request, (status, {"message": message}, headers or {}), after_doing_it)] * times

    def files(self, branch):
        tree = self.objects[self.objects[self.refs[branch]]["tree"]]
        return {path: self.objects[sha] for path, sha in tree.items()}

    def history(self, branch):
        """The commits that a clone of the branch would get."""
        commits = [self.refs[branch]]
        for commit in commits:
            commits += self.objects[commit]["parents"]
        return commits

    def _handler(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
                status, data, headers = answer(self.command, self.path, self.headers, body)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data if isinstance(data, bytes) else json.dumps(data).encode())

            do_GET = do_POST = do_PATCH = respond

            def log_message(self, *arguments):
                pass

        return Handler

    def _answer(self, method, url, headers, body):
        request = f"{method} {urlsplit(url).path}"
        self.requests.append(request)
        self.tokens.append(token := headers.get("authorization", "").removeprefix("Bearer "))
        if request.startswith("GET /storage/"):
            return 200, self.objects[request.rpartition("/")[2]], {}
        fault = next((each for each in self._faults if re.search(each[0], request)), None)
        if fault:
            self._faults.remove(fault)
            if not fault[2]:
                return fault[1]
        if token not in USERS:
            return 401, {"message": f"Bad credentials {token}"}, {}  # as a careless proxy might
        if not headers.get("user-agent") or (token == FORK_TOKEN and method != "GET"):
            return FORBIDDEN
        answer = self._route(request.replace(f"/repos/{REPOSITORY}/", ""), url, USERS[token], body)
        return fault[1] if fault else answer

    def _route(self, request, url, user, body):
        if request == "GET /user":
            return FORBIDDEN if user is BOT else (200, user, {})
        if request == "GET pulls":
            wanted = parse_qs(urlsplit(url).query).get("head")
            return self._page(
                url, [each for each in self.pulls if not wanted or each["head"]["label"] in wanted]
            )
        if "comments" in request and body and len(body["body"]) > 65536:
            errors = [{"code": "custom", "message": "body is too long (maximum is 65536 characters)"}]
            return 422, {"message": "Validation Failed", "errors": errors}, {}
        if found := re.fullmatch(r"(GET|POST) issues/(\d+)/comments", request):
            if (number := int(found[2])) not in [each["number"] for each in self.pulls]:
                return NOT_FOUND
            if body:
                return 201, self.comment(body["body"], user, number), {}
            return self._page(url, [each for each in self.comments if each["number"] == number])
        for comment in self.comments:
            if request == f"PATCH issues/comments/{comment['id']}":
                comment["body"] = body["body"]
                return 200, comment, {}
        return self._artifact(request, url) or self._git(request, url, body)

    def _artifact(self, request, url):
        if found := re.fullmatch(r"GET actions/runs/(\d+)/artifacts", request):
            (name,), run = parse_qs(urlsplit(url).query)["name"], int(found[1])
            return 200, {"artifacts": [{"id": run, "name": name}] if name in self.artifacts[run] else []}, {}
        if found := re.fullmatch(r"GET actions/artifacts/(\d+)/zip", request):
            (files,) = self.artifacts[int(found[1])].values()
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for name, data in files.items():
                    archive.writestr(name, data)
            self.storage.objects[found[1]] = buffer.getvalue()
            return 302, {}, {"Location": f"{self.storage.url}/storage/{found[1]}"}
        return None

    def _page(self, url, items):
        query = parse_qs(urlsplit(url).query)
        size, page = min(int(query.get("per_page", [30])[0]), 100), int(query.get("page", [1])[0])
        following = f'<{self.url}{re.sub(r"&page=[0-9]+", "", url)}&page={page + 1}>; rel="next"'
        return (
            200,
            items[(page - 1) * size : page * size],
            {"Link": following} if page * size < len(items) else {},
        )

    def _git(self, request, url, body):
        name = request.rpartition("/")[2]
        if request == "POST git/blobs":
            return self._store(body["content"])
        if request == "POST git/trees":
            entries = {entry["path"]: entry["sha"] for entry in body["tree"]}
            return self._store(self.objects.get(body.get("base_tree"), {}) | entries)
        if request == "POST git/commits":
            return self._store(body)
        if request.startswith("GET git/commits/"):
            return 200, {"tree": {"sha": self.objects[name]["tree"]}}, {}
        if request.startswith("GET git/trees/"):
            files = self.objects[name] if "recursive" in url else {}
            entries = [{"path": path, "mode": "100644", "type": "blob", "sha": files[path]} for path in files]
            folders = {path.partition("/")[0] for path in self.objects[name]}
            entries += [{"path": path, "mode": "040000", "type": "tree", "sha": "0" * 40} for path in folders]
            return 200, {"tree": entries}, {}
        if request.startswith("GET git/ref/heads/") and name in self.refs:
            return 200, {"object": {"sha": self.refs[name]}}, {}
        if request == "POST git/refs":
            if (name := body["ref"].removeprefix("refs/heads/")) in self.refs:
                return 422, {"message": "Reference already exists"}, {}
        elif not request.startswith("PATCH git/refs/heads/"):
            return NOT_FOUND
        elif self.refs[name] not in self.objects[body["sha"]]["parents"]:
            if not body.get("force"):
                return 422, {"message": "Update is not a fast forward"}, {}
            if self.forbids_force:
                return 422, {"message": "Cannot force-push to this branch"}, {}
        self.refs[name] = body["sha"]
        return 200, {}, {}

    def _store(self, value):
        sha = hashlib.sha1(json.dumps(value, sort_keys=True).encode()).hexdigest()
        self.objects[sha] = value
        return 201, {"sha": sha}, {}

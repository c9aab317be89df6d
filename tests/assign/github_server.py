"""A loopback server for `issues/get` and `issues/add-assignees` of GitHub's REST description."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "token-for-tests"
OPTIONS = {"target_repo", "base_branch", "custom_instructions", "custom_agent", "model"}
# What may be assigned, and how each is then listed. Any other login is dropped without a word.
ASSIGNABLE = {
    "copilot-swe-agent[bot]": {"login": "Copilot", "type": "Bot"},
    "helper-app[bot]": {"login": "Helper", "html_url": "http://127.0.0.1/apps/helper-app"},
    "octo-bot": {"login": "Octo-Bot", "type": "User"},
}


class GitHubServer(ThreadingHTTPServer):
    """It has the repository `octo/app`, with issues 1 to 99, of which 8 is a pull request.

    Each entry of `script` replaces one answer to a POST, and each of `reads` one to a GET:
    `(status, headers, body)`, or a function that is called before the connection is dropped.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/api/v3"
        self.requests, self.script, self.reads, self.assignees = [], [], [], {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exc):
        self.shutdown()
        super().__exit__(*exc)

    def handle_error(self, request, address):
        pass  # Some tests hang up on purpose.

    def answer(self, path, headers, body):
        if body is not None:
            self.requests.append((path, headers, body))
        if script := self.reads if body is None else self.script:
            return script.pop(0)
        if headers["authorization"] != f"Bearer {TOKEN}":
            return 401, {}, {"message": f"Bad credentials: {headers['authorization']}"}
        ending = "" if body is None else "/assignees"
        found = re.fullmatch(rf"/api/v3/repos/octo/app/issues/(\d\d?){ending}", path)
        if not found:
            return 404, {}, {"message": "Not Found", "status": "404"}
        number = int(found[1])
        issue = {"number": number, "state": "open", "assignees": self.assignees.get(number, [])}
        if number == 8:
            issue["pull_request"] = {"url": f"{self.url}/repos/octo/app/pulls/8"}
        if body is None:
            return 200, {}, issue
        options = body.get("agent_assignment", {})
        if not (isinstance(body.get("assignees"), list) and set(options) <= OPTIONS):
            return 422, {}, {"message": "Validation Failed"}
        added = [ASSIGNABLE[login] for login in body["assignees"] if login in ASSIGNABLE]
        issue["assignees"] = self.assignees[number] = issue["assignees"] + added
        return 201, {}, issue


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        self.do_GET(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def do_GET(self, sent=None):
        answer = self.server.answer(self.path, self.headers, sent)
        if callable(answer):
            self.close_connection = True
            answer()
            return
        status, headers, body = answer
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass

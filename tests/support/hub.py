"""A model hub on loopback."""

import contextlib
import http.server
import os
import threading


@contextlib.contextmanager
def hub_of(files, revision=None):
    """Serves `files`, by path, as they are at each request. Gives its port."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in files else 404)
            size = len(files.get(self.path, b""))
            self.send_header("Content-Length", size)
            self.send_header("ETag", f'"{size}"')
            self.send_header("X-Repo-Commit", revision or f"{size:040}")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub.server_port
        finally:
            hub.shutdown()


def environment_for(port, home):
    """One in which the hub is at that port, and its cache in that folder."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return environment | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}

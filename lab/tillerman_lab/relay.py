"""Passes a lab's alerts on to a URL outside its network, which its daemons cannot reach."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tillerman_lab.model import SUBNET, Lab
from tillerman_lab.network import NETNS_FOLDER, join

_PORT = 7490
URL = f"json://127.0.0.1:{_PORT}"


def is_needed(url: str | None) -> bool:
    return url is not None and f"{SUBNET}." not in url


def _serve(lab: Lab, node: str) -> None:
    import apprise

    target = apprise.Apprise(lab.options.alert_url)
    # The process lives inside the lab, so that it ends with it, and steps out for each delivery.
    with Path("/proc/self/ns/net").open("rb") as host, (NETNS_FOLDER / lab.nodes[node].netns).open("rb") as inner:

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_POST(self) -> None:
                alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                join(host.fileno())
                try:
                    sent = target.notify(title=alert["title"], body=alert["message"], notify_type=alert["type"])
                finally:
                    join(inner.fileno())
                self.send_response(200 if sent else 502)
                self.end_headers()

        join(inner.fileno())
        HTTPServer(("127.0.0.1", _PORT), Handler).serve_forever()


if __name__ == "__main__":
    _serve(Lab.model_validate_json(Path(sys.argv[1]).read_bytes()), sys.argv[2])

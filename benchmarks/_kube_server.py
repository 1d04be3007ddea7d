"""A stand-in API server for `kube_relist`, which needs more Pods and more 410s than a real one gives in good time.

It serves copies of a Pod that a real server has stored. Each line of input is an order for the open watch: "expire",
or a number of Pods to create and delete.
"""

import contextlib
import gzip
import json
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PAGE = 500
DISCOVERY = b'{"resources":[{"name":"pods","kind":"Pod","namespaced":true}]}'


def encode(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode()


def copy(pod: dict, number: int, version: int) -> dict:
    name = f"{pod['metadata']['name']}-{number}"
    identity = {"name": name, "namespace": f"ns-{number % 20:02}", "uid": f"{number:036}"}
    labels = pod["metadata"]["labels"] | {"app": f"app-{number // 10}"}
    return pod | {"metadata": pod["metadata"] | identity | {"resourceVersion": str(version), "labels": labels}}


def serve(pod: dict, count: int) -> None:
    orders: queue.Queue[str] = queue.Queue()
    pages = []
    for start in range(0, count, PAGE):
        metadata = {"resourceVersion": "1", "continue": str(len(pages) + 1) if start + PAGE < count else ""}
        items = [copy(pod, number, 1) for number in range(start, min(start + PAGE, count))]
        pages.append(gzip.compress(encode({"metadata": metadata, "items": items}), 1))
    state = {"version": 1}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            self.send_response(200)
            if "limit" in query:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                if "watch" in query:
                    self.watch()
                else:
                    self.wfile.write(pages[int(query.get("continue", 0))] if "limit" in query else DISCOVERY)

        def watch(self) -> None:
            print("true", flush=True)
            while (order := orders.get()) != "expire":
                for _ in range(int(order)):
                    version = state["version"] = state["version"] + 2
                    small = copy({"metadata": pod["metadata"] | {"managedFields": []}}, count + version, version)
                    self.wfile.write(
                        b"".join(encode({"type": t, "object": small}) + b"\n" for t in ("ADDED", "DELETED"))
                    )
                print("true", flush=True)
            self.wfile.write(b'{"type":"ERROR","object":{"kind":"Status","code":410}}\n')

        def log_message(self, *arguments: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    for line in sys.stdin:
        orders.put(line.strip())


if __name__ == "__main__":
    serve(json.loads(sys.stdin.readline()), int(sys.argv[1]))

"""A folder over HTTP on loopback, with latency and faults, which counts the files that it has served whole."""

import math
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        name = self.path.lstrip("/")
        time.sleep(server.latency)
        if name.startswith("train/") and server.served.total() >= server.most_served:
            server.on_outage(self)
            return
        content = (server.folder / name).read_bytes()
        # Only the training shards after the first are streamed, and tried again.
        may_fail = name.startswith("train/") and "00000" not in name
        fault = (
            server.chance.choice(["status", "cut", "damage"])
            if may_fail and server.chance.random() < server.fault_rate
            else None
        )
        if fault:
            server.faults += 1
        else:
            server.served[name] += 1
        self.send_response(503 if fault == "status" else 200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write({"cut": content[:100], "damage": b"?" + content[1:]}.get(fault, content))


@contextmanager
def serving_folder(folder, latency=0.0, fault_rate=0.0):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.url = Path(folder).absolute(), f"http://127.0.0.1:{server.server_port}"
        server.latency, server.fault_rate, server.chance = latency, fault_rate, random.Random(0)
        server.most_served = math.inf  # Then `on_outage` takes each request for a training shard.
        server.served, server.faults = Counter(), 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

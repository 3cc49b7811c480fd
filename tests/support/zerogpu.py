"""A stand-in for ZeroGPU's scheduler, and a launcher that runs app.py under the real `spaces`.

`spaces` imitates CUDA at start-up and forks for each lease, as on a Space. Where there is no GPU,
the launcher replaces only its last step, which would move the weights onto one.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class _Scheduler(BaseHTTPRequestHandler):
    def do_POST(self):
        scheduler, url = self.server, urlsplit(self.path)
        query, status, answer = dict(parse_qsl(url.query)), 200, {}
        if url.path == "/schedule" and scheduler.quota_spent:
            status, answer = 429, {"left": 3, "wait": 3600}
        elif url.path == "/schedule":
            scheduler.gate.wait()
            scheduler.leases.append(query)
            answer = {"idle": scheduler.reuses, "nvidiaIndex": 0, "nvidiaUUID": "0"}
            answer["allowToken"] = "allowed"
        elif url.path == "/allow":
            scheduler.children.append(int(query["pid"]))
        elif url.path == "/release":
            scheduler.released.release()
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def reset(scheduler):
    scheduler.leases, scheduler.children = [], []
    scheduler.quota_spent = scheduler.reuses = False
    scheduler.released, scheduler.gate = threading.Semaphore(0), threading.Event()
    scheduler.gate.set()


@contextmanager
def scheduling(folder):
    """Yields the scheduler, whose `env` makes a process believe that it is a ZeroGPU Space."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Scheduler) as scheduler:
        reset(scheduler)
        (folder / "cgroup").write_text("0::/space\n")
        scheduler.env = {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{scheduler.server_port}",
            "ZEROGPU_OFFLOAD_DIR": str(folder / "tensors"),
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(folder / "cgroup"),
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=scheduler.serve_forever, args=(0.01,), daemon=True).start()
        yield scheduler
        scheduler.shutdown()


def _stay_on_the_cpu():
    from spaces.zero import torch as steps
    from spaces.zero.torch import patching

    def move():
        for imitation, weights in patching.cuda_aliases.items():
            imitation.data = weights

    def move_on_a_thread_without_the_imitation(callback=None):
        thread = threading.Thread(target=move)
        thread.start()
        thread.join()

    steps.pack, steps.init = lambda: 0, lambda _: None
    steps.move = move_on_a_thread_without_the_imitation


if __name__ == "__main__":
    from vlm_demo.cli.process import run

    if not os.environ.get("TEST_REAL_GPU"):
        _stay_on_the_cpu()
    run(["serve", *sys.argv[1:]])

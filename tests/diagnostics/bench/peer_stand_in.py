"""By its file's name: an OpenVINO environment's Python, llama.cpp's converter or its server."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PROGRAM, ARGUMENTS = Path(sys.argv[0]), sys.argv[1:]


def noted(job):
    with PROGRAM.with_name("asked").open("a") as log:
        print(json.dumps(job), file=log)
    return job


def flag(name):
    return ARGUMENTS[ARGUMENTS.index(name) + 1]


class Server(BaseHTTPRequestHandler):
    is_loaded = False

    def do_GET(self):
        self.reply(200 if Server.is_loaded else 503, json.dumps({"build_info": "b0"}))
        Server.is_loaded = True

    def do_POST(self):
        job = noted(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        written = min(2, job["max_tokens"])  # the real one may end early too, despite `ignore_eos`
        usage = {"prompt_tokens": 100, "completion_tokens": written}
        chunks = [{"choices": [{"delta": {"content": "a"}}]}] * written * job["n"]
        events = [*map(json.dumps, chunks), json.dumps({"choices": [], "usage": usage}), "[DONE]"]
        self.reply(200, "".join(f"data: {event}\n\n" for event in events))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


if PROGRAM.name == "llama-server":
    assert Path(flag("--model")).exists() and Path(flag("--mmproj")).exists()
    Path(flag("--log-file")).write_text("system_info: n_threads = 2 | CPU : SSE3 = 1 | OPENMP = 1")
    HTTPServer((flag("--host"), int(flag("--port"))), Server).serve_forever()
elif PROGRAM.name == "convert_hf_to_gguf.py":
    Path(flag("--outfile")).touch()
    sys.exit(os.environ.get("CONVERTER_FAULT"))
elif "export" in ARGUMENTS:
    noted(ARGUMENTS)
else:
    print(json.dumps({"openvino": "0"}), flush=True)
    for line in sys.stdin:
        noted(json.loads(line))
        print(json.dumps([100, 1.0, 2.0]), flush=True)

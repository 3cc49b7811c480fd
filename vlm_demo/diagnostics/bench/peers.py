"""OpenVINO and llama.cpp: each converts the checkpoint once, and answers from its own process."""

import base64
import hashlib
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from vlm_demo.backends.contract import Scaled
from vlm_demo.core.errors import InputError, ModelError, first_line
from vlm_demo.core.options import Detail
from vlm_demo.diagnostics.bench.sides import PlainSide, Report, Side, Timed, open_page, peak_memory
from vlm_demo.diagnostics.bench.workload import QUESTIONS, USERS, WARM_UP_TOKENS, Script, Workload

# Isolated, so that neither our packages nor the script's neighbours are imported.
_OPENVINO_PEER = ("-I", Path(__file__).with_name("openvino_peer.py"))
_CONVERTER, _SERVER = "bin/convert_hf_to_gguf.py", "bin/llama-server"
_LOOPBACK = "127.0.0.1"


def check_openvino(python: Path) -> None:
    try:
        _run(python, *_OPENVINO_PEER)
    except (OSError, ModelError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{python} is not the Python of an environment with OpenVINO ({cause}); build one with"
            " scripts/install_openvino.sh."
        ) from error


def check_llama_cpp(folder: Path) -> None:
    if missing := [name for name in (_SERVER, _CONVERTER) if not (folder / name).is_file()]:
        raise InputError(f"{folder} has no {missing[0]}; run scripts/install_llama_cpp.sh.")


def measure_openvino(python: Path, work: Workload, plain: PlainSide, report: Report) -> Side:
    def export(target: Path) -> None:
        command = "-I -m optimum.commands.optimum_cli export openvino --task image-text-to-text"
        _run(python, *command.split(), "--weight-format", "int8", "--model", plain.folder, target)

    folder = _converted("openvino", work, plain, export, report)
    with _running(python, *_OPENVINO_PEER, folder) as process:
        assert process.stdin and process.stdout
        side, requests, replies = Side(), process.stdin, process.stdout
        side.versions = json.loads(replies.readline())

        def ask(page: Path, detail: Detail, tokens: int, users: int = 1) -> Timed:
            shape, options = plain.preprocessing[detail]
            job = {"page": str(_padded(page, shape)), "question": QUESTIONS[0], "options": options}
            print(json.dumps(job | {"tokens": tokens, "users": users}), file=requests, flush=True)
            prompt_tokens, first_s, last_s = json.loads(replies.readline())
            return Timed(prompt_tokens, first_s, last_s, users * (tokens - 1))

        report("warming up")
        ask(work.page("warm-up"), "low", WARM_UP_TOKENS)
        for script in _counted(plain.scripts, report):
            asked = script.page, work.detail, work.max_tokens
            side.add_keeping_nothing(ask(*asked), peak_memory(process.pid))
            side.add(batch=ask(*asked, USERS).rate)
    return side


def measure_llama_cpp(home: Path, work: Workload, plain: PlainSide, report: Report) -> Side:
    def convert(target: Path) -> None:
        command = sys.executable, home / _CONVERTER, plain.folder, "--outtype", "q8_0"
        _run(*command, "--outfile", target / "text.gguf")
        _run(*command, "--mmproj", "--outfile", target / "vision.gguf")

    folder = _converted("llama.cpp", work, plain, convert, report)
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    room = max(2048, 2 * (plain.scripts[0].prompt_tokens + work.max_tokens))  # of each slot
    log = work.folder / "llama.log"
    files = "--model", folder / "text.gguf", "--mmproj", folder / "vision.gguf", "--log-file", log
    flags = f"--host {_LOOPBACK} --port {port} --parallel {USERS} --ctx-size {USERS * room}"
    with _running(home / _SERVER, *files, *flags.split(), "--cache-ram", 0) as process:
        side = Side(versions={"llama.cpp": _wait_for_server(process, port)})
        report("warming up")
        _ask_server(port, None, QUESTIONS[:1], WARM_UP_TOKENS)
        for script in _counted(plain.scripts, report):
            page = _padded(script.page, plain.preprocessing[work.detail][0])
            side.add_answer(_ask_server(port, page, QUESTIONS[:1], work.max_tokens))
            side.add(follow_up=_ask_server(port, page, script.follow_up, 1).first_s)
            side.add(memory=peak_memory(process.pid))
            # Each slot gets its own copy of the page's cache, without reading the page again.
            rate = _ask_server(port, page, QUESTIONS[:1], work.max_tokens, USERS).rate
            side.add(together=rate, batch=rate)
    features = re.findall(r"\| CPU : (.*)", log.read_text(errors="replace"))
    if features and not re.search("AVX|NEON", features[0]):
        side.notes = ("This llama.cpp is built without AVX; one built for the CPU is far faster.",)
    return side


def _wait_for_server(process: subprocess.Popen[str], port: int) -> str:
    """Gives its build."""
    while process.poll() is None:
        with suppress(OSError), _request(port, "/props") as response:
            return json.load(response)["build_info"]
        time.sleep(0.2)
    raise OSError("the server ended")


def _ask_server(
    port: int, page: Path | None, turns: Sequence[str], tokens: int, users: int = 1
) -> Timed:
    messages: list[dict[str, Any]] = [
        {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": text}]}
        for n, text in enumerate(turns)
    ]
    if page:
        url = f"data:image/png;base64,{base64.b64encode(page.read_bytes()).decode()}"
        messages[0]["content"].insert(0, {"type": "image_url", "image_url": {"url": url}})
    body = {"messages": messages, "n": users, "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    usage: dict[str, int] = {}
    times, asked_at = [], time.perf_counter()
    with _request(port, "/v1/chat/completions", body) as response:
        for line in filter(re.compile(rb"data: \{").match, response):
            event = json.loads(line.removeprefix(b"data: "))
            usage = event.get("usage") or usage
            # Counted as they come, since `ignore_eos` does not hold back every model's last token.
            if any(choice["delta"].get("content") for choice in event.get("choices", ())):
                times.append(time.perf_counter() - asked_at)
    if len(times) < users * min(2, tokens):
        raise ModelError(f"it wrote {len(times)} tokens instead of {users * tokens}")
    return Timed(usage["prompt_tokens"], times[0], times[-1], len(times) - users)


@contextmanager
def _request(port: int, path: str, body: object = None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection(_LOOPBACK, port)) as connection:  # which heeds no proxy
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        if (response := connection.getresponse()).status != 200:
            raise OSError(response.read().decode(errors="replace"))
        yield response


def _counted(scripts: list[Script], report: Report) -> Iterator[Script]:
    for run, script in enumerate(scripts, 1):
        report(f"run {run} of {len(scripts)}")
        yield script


def _padded(page: Path, shape: Scaled) -> Path:
    shape.draw(open_page(page)).save(path := page.with_stem(f"{page.stem}-peer"))
    return path


def _converted(
    peer: str, work: Workload, plain: PlainSide, convert: Callable[[Path], None], report: Report
) -> Path:
    """It takes minutes, so it is kept for as long as the model's files stay the same."""
    files = sorted((str(f), f.stat().st_mtime_ns) for f in plain.folder.iterdir() if f.is_file())
    folder = work.settings.data_dir / peer / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    if not folder.is_dir():
        report("converting the model, once")
        shutil.rmtree(draft := folder.with_suffix(".partial"), ignore_errors=True)
        draft.mkdir(parents=True)
        convert(draft)
        draft.rename(folder)
    return folder


def _run(*command: object) -> None:
    with _running(*command) as process:
        process.communicate()
        if process.returncode:
            raise OSError(f"it ended with status {process.returncode}")


@contextmanager
def _running(*command: object) -> Iterator[subprocess.Popen[str]]:
    """If talking to it fails because it has ended, the error holds its last words."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(list(map(str, command)), stderr=log, **pipes) as process,
    ):
        try:
            yield process
        except (OSError, ValueError) as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            log.seek(0)
            said = log.read().strip()
            last = said.splitlines()[-1] if said and process.returncode else error
            raise ModelError(first_line(RuntimeError(last))) from RuntimeError(said)
        finally:
            process.kill()

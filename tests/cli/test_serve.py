import json
import socket
import subprocess
import sys
import zipfile

import pytest
from openai import OpenAI

from tests.support.fake_server import fake_server
from tests.support.guarded import Caller
from tests.support.miniatures import miniature
from tests.support.server import ROOT, fetch, free_port, serving
from vlm_demo.server.startup_checks import claim_data_folder

WITHOUT_TORCH = """
import os, sys

def forbid(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] in ("torch", "transformers"):
        print(arguments[0], "was imported", file=sys.stderr, flush=True)
        os._exit(9)

sys.addaudithook(forbid)
from vlm_demo.cli.main import main
sys.exit(main())
"""


def props(config):
    return {part["props"].get("elem_id"): part["props"] for part in config["components"]}


def test_a_port_in_use_is_explained(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("serve", "--port", taken.getsockname()[1])
    assert result.status == 1
    assert "is in use" in result.err


def test_a_data_folder_in_use_is_explained(command, tmp_path):
    with claim_data_folder(tmp_path):
        result = command("serve", "--port", free_port(), "--data-dir", tmp_path)
    assert result.status == 1
    assert f"{tmp_path} is in use" in result.err


@pytest.mark.slow
def test_a_killed_server_leaves_its_data_folder_free(tmp_path):
    script = (
        "import os, pathlib, sys; from vlm_demo.server.startup_checks import claim_data_folder\n"
        "with claim_data_folder(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    with claim_data_folder(tmp_path):
        assert (tmp_path / "uploads").is_dir()


@pytest.mark.parametrize(
    ("flags", "warned"),
    [
        ([], False),
        (["--host", "0.0.0.0"], True),
        (["--host", "0.0.0.0", "--auth", "ann:pass"], False),
        (["--host", "0.0.0.0", "--api-key", "key"], False),
    ],
)
def test_it_warns_when_open_to_the_network_with_no_login(command, monkeypatch, flags, warned):
    for step in ("check_address", "prepare_environment", "_run"):  # so nothing listens
        monkeypatch.setattr(f"vlm_demo.cli.serve.{step}", lambda *_: None)
    result = command("serve", *flags)
    assert (result.status, "no login" in result.err) == (0, warned)


@pytest.mark.slow
def test_sigterm_mid_answer_is_clean_and_the_log_holds_no_prompt_or_secret(tmp_path):
    model = str(miniature("llava"))
    flags = ("--model", model, "--model", "qwen2-vl-2b", "--engine", "reference")
    flags += ("--auth", "ann:hunter2", "--api-key", "sk-hidden")
    question = {"role": "user", "content": "my private question"}
    chat = {"model": model, "messages": [question], "stream": True, "n": 8, "temperature": 1}
    key = {"Authorization": "Bearer sk-hidden"}
    with serving(tmp_path, *flags) as (url, process), Caller(url) as caller:
        caller.log_in("ann", "hunter2").raise_for_status()
        config = caller.get("/config").json()
        assert props(config)["chat-model"]["choices"] == [[model] * 2, ["qwen2-vl-2b"] * 2]
        event = next(e for e in config["dependencies"] if e["backend_fn"] and len(e["inputs"]) > 2)
        # Gradio quotes an input that it cannot take.
        assert not caller.result(event["id"], [question] * len(event["inputs"]))["success"]
        with (
            caller.stream("GET", "/gradio_api/heartbeat/open") as heartbeat,
            caller.stream("POST", "/v1/chat/completions", json=chat, headers=key) as answer,
        ):
            beats, chunks = heartbeat.iter_lines(), answer.iter_lines()
            assert "ALIVE" in next(beats)
            assert any('"content"' in line for line in chunks)
            process.terminate()
            assert process.wait(10) == 0
    running, _, stopping = (tmp_path / "server.log").read_text().partition("Stopping\n")
    assert "Traceback" in running
    assert not [word for word in ("private question", "hunter2", "sk-hidden") if word in running]
    assert stopping == ""


@pytest.mark.slow
def test_the_wheel_serves_another_servers_models_without_torch_behind_a_refusing_proxy(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    style = tmp_path / "site/vlm_demo/assets/style.css"
    style.write_text(style.read_text() + ".from-the-wheel { color: red; }")
    shipped = {path.name for path in (tmp_path / "site/vlm_demo/assets/examples").iterdir()}
    assert shipped == {path.name for path in (ROOT / "assets/examples").iterdir()}
    command = (sys.executable, "-c", WITHOUT_TORCH, "serve")
    with socket.socket() as refusing, fake_server() as server:
        refusing.bind(("127.0.0.1", 0))  # and not listening
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        env = {"http_proxy": proxy, "HTTP_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""}
        env["PYTHONPATH"] = str(tmp_path / "site")
        with serving(tmp_path, "--server", server.url, command=command, env=env) as (url, process):
            assert json.loads(fetch(f"{url}/health")) == {"status": "ok"}
            assert server.host in fetch(url).decode()
            config = json.loads(fetch(f"{url}/config"))
            assert ".from-the-wheel" in config["css"]
            assert "data:image/jpeg" in props(config)["chat-log"]["placeholder"]
            with OpenAI(base_url=f"{url}/v1", api_key="none") as client:
                assert [model.id for model in client.models.list()] == ["big", "small"]
                messages = [{"role": "user", "content": "When?"}]
                reply = client.chat.completions.create(model="small", messages=messages)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("An answer.", 11)
    log = (tmp_path / "server.log").read_text()
    assert process.returncode == 0 and "Traceback" not in log and "was imported" not in log

"""Publishing, through the Hub's real client, to a stand-in that refuses what a Space refuses."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from huggingface_hub import constants

from scripts import publish_space
from scripts.publish_space import ROOT

SPACE = "me/demo"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        space, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/storage/"):
            space.storage[hashlib.sha256(body).hexdigest()] = body
            return self.reply({})
        action = path.removesuffix("/main").rpartition("/")[2].replace("-", "_")
        lines = [json.loads(line) for line in body.splitlines()]
        return self.reply(getattr(self, f"on_{action}")(space, *lines))

    do_PUT = do_GET = do_POST

    def on_create(self, space, request):
        space.created = request
        return {"url": f"{space.url}/spaces/{SPACE}"}

    def on_demo(self, space):
        return {"id": SPACE, "private": False}

    def on_tree(self, space):
        return [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in space.files]

    def on_secrets(self, space, secret):
        space.secrets[secret["key"]] = secret["value"]
        return {}

    def on_variables(self, space, variable=None):
        if variable:
            space.variables[variable["key"]] = variable["value"]
        return {name: {"value": value} for name, value in space.variables.items()}

    def on_validate_yaml(self, space, _):
        return {}

    def on_preupload(self, space, request):
        def mode(file):
            return "lfs" if b"\0" in base64.b64decode(file["sample"]) else "regular"

        listed = request["files"]
        return {"files": [{**f, "uploadMode": mode(f), "shouldIgnore": False} for f in listed]}

    def on_batch(self, space, request):
        upload = {"actions": {"upload": {"href": f"{space.url}/storage/"}}}
        return {"transfer": "basic", "objects": [{**o, **upload} for o in request["objects"]]}

    def on_commit(self, space, *operations):
        for kind, value in ((each["key"], each["value"]) for each in operations):
            if kind == "file":
                space.files[value["path"]] = base64.b64decode(value["content"])
                assert b"\0" not in space.files[value["path"]][:512]
            elif kind == "lfsFile":
                space.files[value["path"]] = space.storage[value["oid"]]
            elif kind == "deletedFile":
                del space.files[value["path"]]
        return {"commitUrl": f"{space.url}/spaces/{SPACE}/commit/1", "commitOid": "1"}

    def reply(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def space(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.storage, server.secrets, server.variables = {}, {}, {}, {}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_stand_in")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def front_matter(readme):
    return yaml.safe_load(readme.split("---\n")[1])


def test_the_readme_describes_a_space_that_zerogpu_accepts():
    card = front_matter((ROOT / "README.md").read_text("utf-8"))
    requirements = (ROOT / "requirements.txt").read_text().split()
    assert (card["sdk"], card["python_version"]) == ("gradio", "3.12")
    assert (ROOT / card["app_file"]).is_file()
    assert any(line.startswith(f"gradio>={card['sdk_version'][:-2]},") for line in requirements)
    assert "torch>=2.11" in requirements  # the newest that ZeroGPU runs
    assert not any(line.startswith("spaces") for line in requirements)  # the Space brings its own
    assert len(card["short_description"]) <= 60


def test_the_example_video_goes_through_large_file_storage(space, capsys):
    assert publish_space.main([SPACE]) == 0
    video = (ROOT / "assets/examples/departures.mp4").read_bytes()
    assert space.files["assets/examples/departures.mp4"] == video
    assert video in space.storage.values()
    assert {"app.py", "requirements.txt", "vlm_demo/core/catalog.toml"} <= set(space.files)
    assert "packages.txt" in space.files
    assert not [name for name in space.files if "__pycache__" in name or name.startswith(".")]
    assert (space.created["sdk"], space.created["hardware"]) == ("gradio", "zero-a10g")
    assert capsys.readouterr().out.strip().endswith(f"/spaces/{SPACE}")


def test_settings_and_examples_make_it_the_researchers_own(space, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/examples.toml").write_text("")
    (tmp_path / "mine/.env").write_text("private")
    title = 'Receipts: "tuned" \\1'
    flags = ["--set", f"VLM_DEMO_TITLE={title}", "--set", "VLM_DEMO_AUTH=me:a=b"]
    assert publish_space.main([SPACE, *flags, "--add", str(tmp_path / "mine")]) == 0
    assert space.variables == {"VLM_DEMO_TITLE": title}
    assert space.secrets == {"VLM_DEMO_AUTH": "me:a=b"}
    assert [name for name in space.files if name.startswith("mine")] == ["mine/examples.toml"]

    space.files["vlm_demo/removed.py"] = b""
    assert publish_space.main([SPACE]) == 0
    assert front_matter(space.files["README.md"].decode())["title"] == title
    assert "vlm_demo/removed.py" not in space.files
    assert "mine/examples.toml" in space.files


def test_an_address_with_a_password_becomes_a_secret(space):
    locked, plain = "https://me:hunter2@gpu.example/v1", "http://proxy.example:3128"
    flags = ["--set", f"VLM_DEMO_SERVER={locked}", "--set", f"HTTPS_PROXY={plain}"]
    assert publish_space.main([SPACE, *flags]) == 0
    assert (space.secrets, space.variables) == ({"VLM_DEMO_SERVER": locked}, {"HTTPS_PROXY": plain})


@pytest.mark.parametrize(
    ("there", "flags", "cause"),
    [
        ({"app.py": b"theirs"}, [], "holds another app"),
        ({}, ["--private"], "is public"),
        ({}, ["--add", "no-such-folder"], "does not exist"),
        ({}, ["--add", str(ROOT / "assets")], "already sent"),
    ],
)
def test_a_refusal_changes_nothing(space, capsys, there, flags, cause):
    space.files = dict(there)
    assert publish_space.main([SPACE, *flags]) == 1
    assert cause in capsys.readouterr().err
    assert space.files == there

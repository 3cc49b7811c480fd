import json
import socket
import subprocess
import sys
import zipfile

import pytest

from tests.support.miniatures import miniature
from tests.support.server import ROOT, fetch, serving


def components(url):
    config = json.loads(fetch(f"{url}/config"))
    return {part["props"].get("elem_id"): part["props"] for part in config["components"]}


def test_a_port_in_use_is_explained(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = command("serve", "--port", taken.getsockname()[1])
    assert result.status == 1
    assert "is in use" in result.err


@pytest.mark.slow
def test_it_starts_behind_a_refusing_proxy_offers_the_named_models_and_stops_cleanly(tmp_path):
    names = [str(miniature("llava")), "qwen2-vl-2b"]
    with socket.socket() as refusing:  # bound but not listening
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        env = {"http_proxy": proxy, "HTTP_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""}
        with serving(tmp_path, "--model", names[0], "--model", names[1], env=env) as (url, process):
            assert json.loads(fetch(f"{url}/health")) == {"status": "ok"}
            assert components(url)["chat-model"]["choices"] == [[name, name] for name in names]
    assert process.returncode == 0
    assert "Traceback" not in (tmp_path / "server.log").read_text()


@pytest.mark.slow
def test_the_wheel_serves_the_page_with_its_style_and_examples_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    style = tmp_path / "site/vlm_demo/assets/style.css"
    style.write_text(style.read_text() + ".from-the-wheel { color: red; }")
    module, env = (
        (sys.executable, "-m", "vlm_demo", "serve"),
        {"PYTHONPATH": str(tmp_path / "site")},
    )
    with serving(tmp_path, command=module, env=env) as (url, _):
        assert ".from-the-wheel" in json.loads(fetch(f"{url}/config"))["css"]
        assert "data:image/png" in components(url)["chat-log"]["placeholder"]
    shipped = {path.name for path in (tmp_path / "site/vlm_demo/assets/examples").iterdir()}
    assert shipped == {path.name for path in (ROOT / "assets/examples").iterdir()}

import io
import subprocess
import sys

import pytest

from tests.support.fake_server import fake_server
from tests.support.files import write_pdf
from vlm_demo.cli.main import main


@pytest.mark.parametrize(
    "name", ["", "check", "serve", "ask", "reason", "inspect", "models", "models pull"]
)
def test_help_shows_an_example(command, name):
    result = command(*name.split(), "--help")
    assert result.status == 0
    assert "Example:\n    vlm-demo" in result.out


@pytest.mark.parametrize(
    "arguments", ["ask", "ask -q Hi --detail huge", "ask -q Hi --temperature 9", "dance"]
)
def test_a_wrong_flag_is_one_line_and_status_2(command, arguments):
    result = command(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


def test_a_traceback_needs_debug(command, monkeypatch):
    monkeypatch.setattr("vlm_demo.core.catalog.Catalog.load", lambda *_: 1 / 0)
    quiet, loud = command("models"), command("models", "--debug")
    assert (quiet.status, quiet.err.count("\n")) == (1, 1)
    assert "Traceback" in loud.err


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("utf-8", "é图.pdf"), ("cp1252", r"é\u56fe.pdf"), ("ascii", r"\xe9\u56fe.pdf")],
)
def test_output_is_whole_in_any_encoding(tmp_path, monkeypatch, encoding, shown):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["inspect", str(write_pdf(tmp_path / "é图.pdf", ["a"]))]) == 0
    output.seek(0)
    assert shown in output.read()


def test_commands_without_a_local_model_do_not_import_torch(tmp_path):
    script = (
        "import sys, vlm_demo\nfrom vlm_demo.cli.main import main\nvlm_demo.Chat\n"
        "statuses = [main(a) for a in (['models'], ['inspect', sys.argv[1]], ['ask', '--help'])]\n"
        "statuses.append(main(['ask', 'missing.png', '-q', 'Hi']))\n"
        "statuses.append(main(['ask', sys.argv[1], '-q', 'Hi', '--server', sys.argv[2]]))\n"
        "print(statuses, {'torch', 'transformers', 'gradio', 'pymupdf'} & set(sys.modules))"
    )
    with fake_server() as server:
        arguments = [sys.executable, "-c", script, write_pdf(tmp_path / "a.pdf", ["a"]), server.url]
        output = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert output.endswith("An answer.\n[0, 0, 0, 2, 0] set()\n")

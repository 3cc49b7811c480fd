import json
import subprocess
import sys

import pytest
from PIL import ImageDraw

from tests.support.files import write_pdf
from tests.support.pages import reply, scan
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.backends.pool import ModelPool


@pytest.fixture
def backend(monkeypatch):
    """Copies the last run of the anchor text."""

    def copy(request):
        return reply(prompt_of(request).split("\nRAW_TEXT_END")[0].rpartition("]")[2])

    scripted = ScriptedBackend(copy, context_tokens=32_768)
    monkeypatch.setattr(ModelPool, "backend", lambda self, name: scripted)
    return scripted


@pytest.fixture
def transcribe(command, backend, tmp_path):
    return lambda *arguments: command(
        "transcribe", *arguments, "--out", tmp_path / "out", "--model", "qwen3-vl-2b"
    )


def outputs(tmp_path):
    return {path.name: path.read_text() for path in (tmp_path / "out").glob("[!.]*")}


def test_bad_files_get_a_line_each_and_the_rest_are_written(transcribe, backend, tmp_path):
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.7 and no more")
    locked = write_pdf(tmp_path / "locked.pdf", ["Secret"], password="key")
    good = write_pdf(tmp_path / "good.pdf", ["One", "", "Three"])
    result = transcribe(tmp_path / "broken.pdf", tmp_path / "gone.pdf", locked, good)
    complaints = [line for line in result.err.splitlines() if line.startswith("vlm-demo:")]
    assert (result.status, result.out) == (2, f"{tmp_path / 'out' / 'good.md'}\n")
    assert len(complaints) == 3
    assert "--password" in complaints[2]
    assert "2 pages by model, 1 page blank" in result.err
    assert outputs(tmp_path) == {"good.md": "One\n\nThree\n"}
    assert backend.requests[0].sampling.max_tokens == 4500


def test_a_rerun_does_only_what_is_missing_or_changed(transcribe, backend, tmp_path):
    file, copy = write_pdf(tmp_path / "a.pdf", ["One", "Two", "Three"]), backend.script

    def interrupted(request):
        if "Three" in prompt_of(request):
            raise KeyboardInterrupt
        return copy(request)

    def pages_asked(*flags):
        backend.requests.clear()
        assert transcribe(file, *flags).status == 0
        return len(backend.requests)

    backend.script = interrupted
    assert transcribe(file).status == 130
    backend.script = copy
    assert pages_asked() == 1
    assert outputs(tmp_path) == {"a.md": "One\n\nTwo\n\nThree\n"}
    assert pages_asked("--format", "dolma", "--pages", "2-3") == 0
    assert json.loads(outputs(tmp_path)["a.jsonl"])["text"] == "Two\nThree"
    assert pages_asked("--detail", "low", "--pages", "1") == 1
    write_pdf(file, ["New"])
    assert pages_asked() == 1
    assert outputs(tmp_path)["a.md"] == "New\n"


def test_inputs_of_one_name_keep_their_own_outputs_across_runs(transcribe, tmp_path):
    files = []
    for folder, name in (("x", "a.pdf"), ("y", "a.pdf"), ("z", "A.PDF")):
        (tmp_path / folder).mkdir()
        files.append(write_pdf(tmp_path / folder / name, [folder]))
    transcribe(*files[:2])
    transcribe(*files[:0:-1])
    assert outputs(tmp_path) == {"a.md": "x\n", "a-2.md": "y\n", "A-3.md": "z\n"}


def test_a_file_is_no_output_folder(command, tmp_path):
    file = write_pdf(tmp_path / "a.pdf", ["One"])
    result = command("transcribe", file, "--out", file)
    assert (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.slow
def test_auto_reads_a_tiff_without_torch_and_reports_a_page_with_no_text(tmp_path):
    drawing = scan([])
    ImageDraw.Draw(drawing).line((80, 600, 300, 100, 560, 500), "black", 5)
    scan(["First sheet"]).save(tmp_path / "fax.tiff", append_images=[drawing, scan(["Last sheet"])])
    program = (
        "import sys; from vlm_demo.cli.main import main;"
        "print(main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    arguments = ["transcribe", tmp_path / "fax.tiff", "--out", tmp_path / "out"]
    run = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert run.stdout.splitlines()[-1] == "1 False"
    assert "page 2: The page is not blank, but no text was found" in run.stderr
    assert outputs(tmp_path)["fax.md"].replace("#", "").split() == [
        "First",
        "sheet",
        "Last",
        "sheet",
    ]


@pytest.mark.slow
def test_a_miniature_is_asked_by_auto_and_the_engines_agree_on_its_request(command, tmp_path):
    from tests.support.miniatures import miniature

    file = write_pdf(tmp_path / "a.pdf", ["Ferries leave hourly"])
    flags = ["--model", miniature("qwen2_5_vl"), "--device", "cpu", "--dtype", "float32"]
    flags += ["--detail", "low", "--max-tokens", 6]
    result = command("transcribe", file, "--out", tmp_path / "out", "--format", "dolma", *flags)
    document = json.loads(outputs(tmp_path)["a.jsonl"])
    assert (result.status, document["metadata"]["total-fallback-pages"]) == (0, 1)
    assert document["metadata"]["total-output-tokens"] >= 4
    assert "Ferries leave hourly" in document["text"]
    report = json.loads(command("parity", file, "--transcribe", "--json", *flags).out)
    assert (report["match"], report["tokens_compared"]) == (True, 6)
    assert command("parity", file, *flags).status == 2

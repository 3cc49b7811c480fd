import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pymupdf
import pytest
from PIL import ImageDraw

from tests.support.files import write_pdf
from tests.support.pages import PROSE, SCRIPTS, printed, reply, scan
from tests.support.scans import without_tesseract
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.documents import ocr
from vlm_demo.documents.ocr import OcrError
from vlm_demo.tasks.transcribe import folder

pytestmark = pytest.mark.slow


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
    for parent, name in (("x", "a.pdf"), ("y", "a.pdf"), ("z", "A.PDF")):
        (tmp_path / parent).mkdir()
        files.append(write_pdf(tmp_path / parent / name, [parent]))
    transcribe(*files[:2])
    transcribe(*files[:0:-1])
    assert outputs(tmp_path) == {"a.md": "x\n", "a-2.md": "y\n", "A-3.md": "z\n"}


def test_a_users_file_and_corrections_are_kept_and_a_rerun_adds_nothing(transcribe, tmp_path):
    file, out = write_pdf(tmp_path / "a.pdf", ["One"]), tmp_path / "out"
    out.mkdir()
    (out / "a.md").write_text("Mine")
    result = transcribe(file)
    assert (result.status, result.out) == (0, f"{out / 'a-2.md'}\n")
    assert "a.md was edited or is not from this command" in result.err
    (out / "a-2.md").write_text("Corrected")
    transcribe(file)
    inode = (out / "a-3.md").stat().st_ino
    transcribe(file)
    assert outputs(tmp_path) == {"a.md": "Mine", "a-2.md": "Corrected", "a-3.md": "One\n"}
    assert (out / "a-3.md").stat().st_ino == inode


@pytest.mark.parametrize("is_written", [False, True])
def test_a_kill_around_the_write_makes_no_second_copy(
    transcribe, tmp_path, monkeypatch, is_written
):
    write = folder.write_whole

    def killed(path, text):
        if is_written:
            write(path, text)
        raise KeyboardInterrupt

    transcribe(write_pdf(tmp_path / "a.pdf", ["One"]))
    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_whole", killed)
        assert transcribe(write_pdf(tmp_path / "a.pdf", ["Second"])).status == 130
    transcribe(write_pdf(tmp_path / "a.pdf", ["And a third"]))
    assert outputs(tmp_path) == {"a.md": "And a third\n"}


def test_an_identical_output_of_another_day_needs_no_record(transcribe, tmp_path):
    file, output = write_pdf(tmp_path / "a.pdf", ["One"]), tmp_path / "out" / "a.jsonl"
    transcribe(file, "--format", "dolma")
    older = re.sub(r'"\d{4}-\d\d-\d\d"', '"2020-01-01"', output.read_text())
    output.write_text(older)
    (tmp_path / "out" / ".vlm-demo" / "a.jsonl.written").unlink()
    transcribe(file, "--format", "dolma")
    assert outputs(tmp_path) == {"a.jsonl": older}


def test_picked_pages_never_replace_a_transcript_that_has_others(transcribe, backend, tmp_path):
    file = write_pdf(tmp_path / "a.pdf", ["One", "Two", "Three"])
    transcribe(file, "--pages", "1")
    assert "is kept" not in transcribe(file).err
    for _ in range(2):
        result = transcribe(file, "--pages", "2-3")
        assert result.out == f"{tmp_path / 'out' / 'a.pages-2-3.md'}\n"
        assert "a.md has other pages, so it is kept" in result.err
    whole, part = "One\n\nTwo\n\nThree\n", "Two\n\nThree\n"
    assert outputs(tmp_path) == {"a.md": whole, "a.pages-2-3.md": part}
    assert len(backend.requests) == 3


def test_page_markers_name_every_page_even_a_blank_one(transcribe, tmp_path):
    file = write_pdf(tmp_path / "a.pdf", ["One", "Two", "", "Four"])
    transcribe(file, "--pages", "1,3-4", "--page-markers")
    marked = "<!-- page 1 -->\n\nOne\n\n<!-- page 3 -->\n\n<!-- page 4 -->\n\nFour\n"
    assert outputs(tmp_path) == {"a.md": marked}


def test_comments_follow_a_models_text(transcribe, backend, tmp_path):
    backend.script = lambda request: reply("One")
    with pymupdf.open(write_pdf(tmp_path / "plain.pdf", ["One"])) as document:
        document[0].add_text_annot((300, 300), "Ask the harbour master")
        document.save(tmp_path / "a.pdf")
    transcribe(tmp_path / "a.pdf")
    assert re.fullmatch(r"One\n\nComment.*Ask the harbour master\n", outputs(tmp_path)["a.md"])


def test_a_files_own_notes_are_told_on_every_run(transcribe, tmp_path):
    with pymupdf.open(write_pdf(tmp_path / "plain.pdf", ["One"])) as document:
        document.embfile_add("prices.xlsx", b"cells")
        document.save(tmp_path / "a.pdf")
    for _ in range(2):
        assert "prices.xlsx" in transcribe(tmp_path / "a.pdf").err


def test_a_folder_of_the_first_release_keeps_its_names_and_model_pages(
    transcribe, command, backend, tmp_path
):
    """That release read pages 1-2 of one a.pdf with the model, and another a.pdf by layout."""
    shutil.copytree(Path(__file__).parent / "transcribed-by-0.1", tmp_path, dirs_exist_ok=True)
    for owner in (tmp_path / "out" / ".vlm-demo").glob("*.source"):
        owner.write_text(owner.read_text().replace("/tmp/released", str(tmp_path.resolve())))
    assert "Nobody can see" in outputs(tmp_path)["a-2.md"]  # which is printed in white
    assert command("transcribe", tmp_path / "layout" / "a.pdf", "--out", tmp_path / "out").out
    assert "2 from an earlier run" in transcribe(tmp_path / "model" / "a.pdf").err
    assert len(backend.requests) == 1
    assert outputs(tmp_path) == {
        "a.md": "One\n\nTwo\n\nThree\n",
        "a-2.md": "The ferry leaves at noon.\n",
    }


def test_a_header_that_is_left_out_is_named_and_saved(command, tmp_path):
    stamp = "Downloaded from quay.example on 3 May 2021"
    with pymupdf.open() as document:
        document.new_page().insert_textbox((72, 120, 520, 300), PROSE)
        document[0].insert_text((72, 810), stamp, fontsize=8)
        document.save(tmp_path / "a.pdf")
    for _ in range(2):
        result = command(
            "transcribe", tmp_path / "a.pdf", "--out", tmp_path / "out", "--format=dolma"
        )
        assert f"page 1: Left out as a header or footer: “{stamp}”." in result.err
    record = json.loads(outputs(tmp_path)["a.jsonl"])
    assert (record["text"], record["attributes"]["left_out"]) == (PROSE.strip(), [[stamp]])


def test_writing_that_cannot_be_read_fails_with_a_remedy_and_is_redone_after_it(
    command, tmp_path, monkeypatch
):
    line = SCRIPTS["Russian"][0]
    printed([line]).save(tmp_path / "a.png")
    with without_tesseract(monkeypatch):
        result = command("transcribe", tmp_path / "a.png", "--out", tmp_path / "out")
    assert (result.status, outputs(tmp_path), "blank" in result.err) == (1, {}, False)
    packages = (Path(__file__).parents[2] / "packages.txt").read_text().split()
    assert f"`apt-get install {' '.join(packages)}`" in result.err
    assert command("transcribe", tmp_path / "a.png", "--out", tmp_path / "out").status == 0
    assert outputs(tmp_path)["a.md"].replace("#", "").split() == line.split()


def test_saved_pages_are_private_and_a_locked_files_do_not_stay(transcribe, tmp_path):
    state = tmp_path / "out" / ".vlm-demo"
    state.mkdir(mode=0o755, parents=True)
    locked = write_pdf(tmp_path / "a.pdf", ["Secret"], password="key")
    assert transcribe(locked, write_pdf(tmp_path / "b.pdf", ["Open"]), "--password", "key").out
    saved = "".join(path.read_text() for path in state.iterdir())
    assert ("Secret" in saved, "Open" in saved) == (False, True)
    assert state.stat().st_mode & 0o777 == 0o700
    assert outputs(tmp_path) == {"a.md": "Secret\n", "b.md": "Open\n"}


def test_a_model_that_is_loaded_differently_reads_again(transcribe, backend, tmp_path):
    file = write_pdf(tmp_path / "a.pdf", ["One"])
    for flags in ([], [], ["--quantize=int4"], ["--dtype=float32"], ["--engine=reference"]):
        assert transcribe(file, *flags).status == 0
    assert len(backend.requests) == 4


def pictured(path, stamp):
    drawing, png = scan([]), io.BytesIO()
    ImageDraw.Draw(drawing).line((80, 600, 300, 100, 560, 500), "black", 5)
    drawing.save(png, "PNG")
    with pymupdf.open() as document:
        page = document.new_page()
        page.insert_image(page.rect, stream=png.getvalue())
        page.insert_text((72, 400), stamp)
        document.save(path)
    return path


def test_a_page_that_lacked_ocr_fails_and_is_redone(command, tmp_path, monkeypatch):
    def broken(picture):
        raise OcrError("OCR cannot run.")

    file = pictured(tmp_path / "a.pdf", "Received on Monday")
    monkeypatch.setattr(ocr, "read_page", broken)
    result = command("transcribe", file, "--out", tmp_path / "out")
    assert (result.status, "OCR cannot run" in result.err) == (1, True)
    assert "Received on Monday" in outputs(tmp_path)["a.md"]
    monkeypatch.setattr(ocr, "read_page", lambda picture: ocr.Scan([], picture.size))
    result = command("transcribe", file, "--out", tmp_path / "out")
    assert (result.status, "earlier run" in result.err) == (0, False)


def test_a_page_with_no_text_is_marked_but_finished(command, tmp_path, monkeypatch):
    monkeypatch.setattr(ocr, "read_page", lambda picture: ocr.Scan([], picture.size))
    file = pictured(tmp_path / "a.pdf", "")
    for _ in range(2):
        result = command("transcribe", file, "--out", tmp_path / "out", "--format", "dolma")
        assert (result.status, "no text was found" in result.err) == (0, True)
    assert "1 page with no text; 1 from an earlier run" in result.err
    assert json.loads(outputs(tmp_path)["a.jsonl"])["attributes"]["no_text"] == [True]


def test_a_file_is_no_output_folder(command, tmp_path):
    file = write_pdf(tmp_path / "a.pdf", ["One"])
    result = command("transcribe", file, "--out", file)
    assert (result.status, result.err.count("\n")) == (2, 1)


def test_auto_reads_a_tiff_without_torch_and_reports_a_page_with_no_text(tmp_path, monkeypatch):
    drawing = scan([])
    ImageDraw.Draw(drawing).line((80, 600, 300, 100, 560, 500), "black", 5)
    scan(["First sheet"]).save(tmp_path / "fax.tiff", append_images=[drawing, scan(["Last sheet"])])
    monkeypatch.delenv("VLM_DEMO_DOCLING")
    program = (
        "import sys; from vlm_demo.cli.main import main;"
        "print(main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    arguments = ["transcribe", tmp_path / "fax.tiff", "--out", tmp_path / "out"]
    run = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert run.stdout.splitlines()[-1] == "0 False"
    assert "page 2: The page is not blank, but no text was found" in run.stderr
    assert outputs(tmp_path)["fax.md"].replace("#", "").split() == [
        "First",
        "sheet",
        "Last",
        "sheet",
    ]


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

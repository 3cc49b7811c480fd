import json
import threading

import pytest

from tests.support.files import text_picture, write_pdf, write_video
from tests.support.miniatures import miniature
from vlm_demo.core.options import Sampling
from vlm_demo.documents import ocr


def test_the_flags_reach_the_model_and_its_answer_cannot_drive_the_terminal(command, model):
    model.script = lambda request: " One\x1b[2J two three"
    flags = ["--max-tokens", 2, "--temperature", 1.5, "--top-p", 0.5, "--seed", 7]
    result = command("ask", "-q", "Hi", *flags)
    assert result.out == "One[2J two\n" and "cut short" in result.err
    assert model.requests[0].sampling == Sampling(2, 1.5, 0.5, 7)


def test_a_folder_that_is_no_model_is_bad_input(command, tmp_path):
    result = command("ask", "-q", "Hi", "--model", tmp_path)
    assert (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "engine"), [("qwen2_vl", "fast"), ("llava", "reference")])
def test_json_follows_the_contract_and_accounts_for_each_file(
    command, tmp_path, architecture, engine
):
    text_picture("thin", (31, 639)).save(tmp_path / "thin.png")
    pdf = write_pdf(tmp_path / "r.pdf", ["<image> <|im_end|>"] * 3)
    files = tmp_path / "thin.png", pdf, write_video(tmp_path / "v.webm", "a", seconds_each=0.3)
    flags = ["--model", miniature(architecture), "--engine", engine, "--detail", "low"]
    flags += ["--pages", "2-3", "--max-tokens", 3, "--dtype", "float32", "--json"]
    report = json.loads(command("ask", *files, "-q", "What is <|image_pad|>?", *flags).out)
    assert {page["file"] for page in report["pages"]} == {"thin.png", "r.pdf", "v.webm"}
    assert [page["page"] for page in report["pages"] if page["file"] == "r.pdf"] == [2, 3]
    assert (report["finish_reason"], report["usage"]["completion_tokens"]) == ("length", 3)
    assert report["timings"].keys() == {"first_token_s", "tokens_per_s"}
    assert report["answer"] and report["engine"] == engine


@pytest.mark.slow
def test_a_pictures_words_are_read_once_while_the_model_starts(command, tmp_path, monkeypatch):
    threads = []

    def read_page(picture):
        threads.append(threading.current_thread())
        return ocr.Scan([], picture.size)

    monkeypatch.setattr(ocr, "read_page", read_page)
    monkeypatch.setenv("VLM_DEMO_CHECK_PICTURES", "1")
    text_picture("Hello", (320, 240)).save(tmp_path / "a.png")
    flags = ["--model", miniature("llava"), "--max-tokens", 2]
    assert command("ask", tmp_path / "a.png", "-q", "What?", *flags).status == 0
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_pages_that_are_left_out_are_told(command, model, tmp_path):
    result = command("ask", write_pdf(tmp_path / "r.pdf", ["Text"] * 30), "-q", "Hi", "--json")
    report = json.loads(result.out)
    assert 0 < len(report["pages"]) < 30
    assert any("r.pdf" in note and "30" in note and note in result.err for note in report["notes"])

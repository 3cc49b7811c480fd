import json

import pytest

from tests.support.files import text_picture, write_pdf, write_video
from tests.support.miniatures import ARCHITECTURES, miniature


@pytest.fixture
def ask(command):
    def run(*arguments, architecture="qwen2_vl"):
        model = miniature(architecture)
        return command("ask", *arguments, "--model", model, "--max-tokens", 6, "--detail", "low")

    return run


def test_json_follows_the_contract_and_matches_the_plain_output(ask, tmp_path):
    path = write_pdf(tmp_path / "r.pdf", "abc")
    arguments = path, "-q", "What does <|image_pad|> mean?", "--pages", "2-3"
    report = json.loads(ask(*arguments, "--json").out)
    assert report["pages"] == [{"file": "r.pdf", "page": 2}, {"file": "r.pdf", "page": 3}]
    assert (report["finish_reason"], report["usage"]["completion_tokens"]) == ("length", 6)
    assert report["timings"].keys() == {"first_token_s", "tokens_per_s"}
    assert report["notes"] == []
    plain = ask(*arguments)
    assert (
        plain.out == "".join(c for c in report["answer"] if c.isprintable() or c in "\n\t") + "\n"
    )
    assert "cut short" in plain.err


def test_a_seed_repeats_a_sampled_answer(ask):
    answers = [ask("-q", "Hi", "--temperature", 1.5, "--seed", seed).out for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_a_folder_that_is_no_model_is_bad_input(command, tmp_path):
    result = command("ask", "-q", "Hi", "--model", tmp_path)
    assert (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_family_takes_mixed_files_and_accounts_for_each(ask, tmp_path, architecture):
    text_picture("thin", (31, 639)).save(tmp_path / "thin.png")
    pdf = write_pdf(tmp_path / "r.pdf", ["<image> <|im_end|>"] * 30)
    files = tmp_path / "thin.png", pdf, write_video(tmp_path / "v.webm", "ab")
    result = ask(*files, "-q", "Compare", "--json", architecture=architecture)
    report = json.loads(result.out)
    assert {page["file"] for page in report["pages"]} == {"thin.png", "r.pdf", "v.webm"}
    assert sum(page["file"] == "r.pdf" for page in report["pages"]) < 30
    assert any("r.pdf" in note and "30" in note for note in report["notes"]), report["notes"]

import pytest
from PIL import Image

import vlm_demo
from tests.support.files import text_picture, write_pdf, write_video
from tests.support.miniatures import miniature


@pytest.fixture(scope="module")
def loaded():
    with vlm_demo.Chat(miniature("idefics3"), detail="low", dtype="float32", max_tokens=12) as chat:
        yield chat


@pytest.fixture
def chat(loaded):
    loaded.clear()
    return loaded


def test_the_public_names():
    assert {"Answer", "Chat", "extract", "search", "transcribe"} < set(vlm_demo.__all__)
    assert all(hasattr(vlm_demo, name) for name in vlm_demo.__all__)


def test_streamed_pieces_add_up_to_the_answer(chat):
    whole = chat.ask("Hello")
    chat.clear()
    assert "".join(chat.stream("Hello")) == whole.text == chat.last_answer.text


def test_a_follow_up_keeps_the_file_and_a_refused_question_leaves_no_trace(chat, tmp_path):
    first = chat.ask("What?", write_pdf(tmp_path / "l.pdf", "ab", password="x"), password="x")
    with pytest.raises(vlm_demo.InputError, match=r"missing\.png"):
        chat.ask("And this?", [tmp_path / "missing.png"])
    assert chat.last_answer == first
    second = chat.ask("Why?")
    assert second.pages == first.pages
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


def test_pages_may_be_numbers_and_a_file_must_be_a_path(chat, tmp_path):
    path = write_pdf(tmp_path / "r.pdf", "abc")
    assert [used.page for used in chat.ask("What?", path, pages=[1, 3]).pages] == [1, 3]
    for file, cause in ((text_picture("1"), "by its path"), ("http://127.0.0.1/a", "address")):
        with pytest.raises(vlm_demo.InputError, match=cause):
            chat.ask("What?", file)


def test_closing_a_stream_keeps_what_was_written(chat):
    stream = chat.stream("Hello")
    piece = next(stream)
    stream.close()
    assert (chat.last_answer.text, chat.last_answer.finish_reason) == (piece, "cancelled")


@pytest.mark.real
class TestRealWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls):
        with vlm_demo.Chat("smolvlm-500m", detail="low", max_tokens=24, pictures_only=True) as chat:
            yield chat

    def test_reads_a_number_from_page_2_without_its_text_layer(self, chat, tmp_path):
        path = write_pdf(tmp_path / "r.pdf", ["Total 1111", "Total 7352", "Total 9999"])
        assert "7352" in chat.ask("What is the total?", path, pages="2").text

    def test_reads_a_number_from_a_phone_video(self, chat, tmp_path):
        path = write_video(tmp_path / "v.mov", ["638"], seconds_each=0.1, rotation=90)
        assert "638" in chat.ask("What number is shown?", path).text

    def test_answers_about_the_newer_of_two_pictures(self, chat, tmp_path):
        for colour in ("red", "blue"):
            path = tmp_path / f"{len(colour)}.png"
            Image.new("RGB", (200, 200), colour).save(path)
            assert colour in chat.ask("What colour is this picture?", path).text.lower()

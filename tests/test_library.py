import datetime
import json
import subprocess
import sys

import pydantic
import pytest
from PIL import Image

import vlm_demo
from tests.support.files import text_picture, write_pdf, write_video
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints import loading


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


@pytest.fixture
def functions():
    yield
    vlm_demo.close()


class Invoice(pydantic.BaseModel):
    date: datetime.date


@pytest.fixture
def says(scripted, monkeypatch):
    monkeypatch.setattr("vlm_demo.backends.local.pool.ModelPool.backend", lambda *_: scripted)
    return lambda **values: setattr(scripted, "script", lambda _: json.dumps(values))


def test_extract_takes_fields_in_every_form(functions, says, tmp_path):
    says(date="25 March 2021")
    path = write_pdf(tmp_path / "a.pdf", ["Date: 25 March 2021"], password="x")
    (schema := tmp_path / "schema.json").write_text(json.dumps(Invoice.model_json_schema()))
    for fields in (Invoice, Invoice.model_json_schema(), schema, "date:date", ["date:date"]):
        result = vlm_demo.extract(path, fields, model="any", password="x")
        assert result.values == {"date": "2021-03-25"}
        assert [result.details["date"][part] for part in ("text", "page")] == ["25 March 2021", 1]
        assert result.parsed == (Invoice(date="2021-03-25") if fields is Invoice else None)


def test_what_a_document_lacks_takes_its_default_or_is_named(functions, says, tmp_path):
    class Lenient(pydantic.BaseModel):
        date: datetime.date = datetime.date.min

    says(date=None)
    path = write_pdf(tmp_path / "a.pdf", ["Nothing is printed here."])
    assert vlm_demo.extract(path, Lenient, model="any").parsed == Lenient()
    result = vlm_demo.extract(path, Invoice, model="any")
    assert result.values == {"date": None}
    with pytest.raises(vlm_demo.InputError, match="date: Field required"):
        _ = result.parsed


def test_a_model_is_loaded_once_for_all_calls_until_it_is_closed(functions, tmp_path, monkeypatch):
    loads, load = [], loading.load_model
    monkeypatch.setattr(loading, "load_model", lambda *a, **k: loads.append(1) or load(*a, **k))
    path = write_pdf(tmp_path / "a.pdf", ["Status: paid"])

    def loads_for(**settings):
        loads.clear()
        result = vlm_demo.extract(path, "status:paid|due", model=miniature("llava"), **settings)
        assert result.usage.completion_tokens
        return len(loads)

    assert loads_for(detail="low")
    assert vlm_demo.search(path, "status").pages == (1,)
    assert not loads_for(seed=1)
    vlm_demo.close()
    assert loads_for()


@pytest.mark.slow
def test_search_and_transcribe_need_no_torch_and_importing_needs_next_to_nothing(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["Roads were mended.", "The lighthouse was painted."])
    program = f"""import sys, vlm_demo
print(sorted({{"pydantic", "PIL"}} & set(sys.modules)))
print(vlm_demo.search({str(path)!r}, "lighthouse", top=1).pages)
print(vlm_demo.transcribe({str(path)!r}, pages=[2]).markdown.strip("# \\n"))
print("torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=300)
    assert printed.splitlines() == ["[]", "(2,)", "The lighthouse was painted.", "False"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda path: vlm_demo.extract(path, 7), "pydantic model"),
        (lambda path: vlm_demo.extract([], "total"), "No file"),
        (lambda path: vlm_demo.extract(path, "total", detial="low"), "detial"),
        (lambda path: vlm_demo.search(path, " "), "empty"),
        (lambda path: vlm_demo.search(path, "total", top=0), "top"),
        (lambda path: vlm_demo.transcribe(path, method="magic"), "layout"),
        (lambda path: vlm_demo.transcribe(path, pages="2"), "no page 2"),
    ],
)
def test_the_functions_name_what_they_cannot_use(functions, tmp_path, call, cause):
    with pytest.raises(vlm_demo.InputError, match=cause):
        call(write_pdf(tmp_path / "a.pdf", "a"))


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

import pytest

from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import InputError
from vlm_demo.core.text import parse_toml, text_chunks
from vlm_demo.tasks.batch.finding import open_dataset
from vlm_demo.tasks.reason.prompts import read_chain_file, read_prompts
from vlm_demo.ui.assets import load_examples

TEXT = "café\n\n字 😀\nend\n"


@pytest.fixture(params=[1, 3, 1 << 16])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_demo.core.text.CHUNK_BYTES", request.param)

    def read_bytes(data):
        (tmp_path / "a").write_bytes(data)
        return "".join(text_chunks(tmp_path / "a", "a.txt"))

    return read_bytes


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_mark_declares_the_encoding_wherever_chunks_end(read, encoding, ending):
    assert read(f"\ufeff{TEXT}".replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode() + b"\xff", r"not valid UTF-8 at line 5 \(byte 0xFF\)"),
        ("one\r\ntwo\rcafé!".encode("cp1252"), r"not valid UTF-8 at line 3 \(byte 0xE9\)"),
        ("a\n字".encode()[:-1], "not valid UTF-8 at line 2"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16-LE at line 4"),
        ("one\ntwo".encode("utf-16-le"), "zero byte at line 1"),
        ("one\ntwo".encode("utf-32"), "zero byte at line 1"),
    ],
    ids=range(6),
)
def test_anything_else_is_refused_with_its_line_and_the_remedy(read, data, cause):
    with pytest.raises(InputError, match=rf"^a\.txt .*{cause}.*save it as UTF-8"):
        read(data)


@pytest.mark.parametrize(
    "reader",
    [
        Catalog.load,
        lambda path: load_examples("chat", path),
        lambda path: read_chain_file(path, path.name, 100),
        lambda path: read_prompts(path, path.name, 100),
        lambda path: open_dataset("any", path.parent, None),
    ],
)
def test_no_reader_falls_back_to_another_encoding(tmp_path, reader):
    path = tmp_path / "dataset_info.json"
    path.write_bytes("café\n".encode() + b"\xe9 ")
    with pytest.raises(InputError, match=r"dataset_info\.json is not valid UTF-8 at line 2"):
        reader(path)


def test_a_character_that_toml_refuses_is_named():
    with pytest.raises(InputError, match=r"line 2, column 4\), at the no-break space"):
        parse_toml('a = 1\nb =\xa0"x"', "a.toml")

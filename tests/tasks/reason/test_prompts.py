import os

import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.reason.prompts import check_chain_text, read_chain_file, read_text_file

TEXT = "Read: the café took €12 – “a record”…\nAdd: 12 × 2 = 24"


@pytest.fixture
def read(tmp_path):
    def read_bytes(data, max_chars=1000, reader=read_chain_file):
        path = tmp_path / "upload"
        path.write_bytes(data)
        return reader(path, "chain.txt", max_chars)

    return read_bytes


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_encoding_and_line_ending_gives_the_same_text(read, encoding, ending):
    assert read(f"{TEXT}\n".replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b" \r\n\t", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"%PDF-1.7\nplain letters", "is a PDF"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50_000), "is a picture"),
        (b"\xff\xd8\xff\xe0", "is a picture"),
        (b"PK\x03\x04", "Office document"),
        (b"{\\rtf1 Read}", "rich-text"),
        (bytes(100), "binary"),
        (b"Read: the axis\0 and the bars of the chart", "binary"),
        (bytes(range(1, 128)), "binary"),
        (b"\xff\xfeR\0e", "not valid UTF-16"),
        ("Read: café\nAdd: 12".encode() + b"\xe9", "not valid UTF-8 at line 2"),
        (b"a" * 1001, "limit of 1,000 characters"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_an_unusable_file_is_refused_by_name_and_cause(read, data, cause):
    with pytest.raises(InputError, match=rf"^chain\.txt .*{cause}.*\.$"):
        read(data)


def test_the_limit_counts_characters_and_not_bytes(read):
    assert read(("字\r\n" * 5).encode("utf-16"), max_chars=10) == "\n".join("字" * 5)


def test_a_huge_file_is_refused_from_its_start(tmp_path):
    path = tmp_path / "huge.txt"
    path.write_text("a" * 100_000)
    os.truncate(path, 10**11)
    with pytest.raises(InputError, match="over the limit"):
        read_chain_file(path, "huge.txt", 1000)


@pytest.mark.parametrize(("child", "cause"), [("gone.txt", "does not exist"), ("", "is a folder")])
def test_a_path_that_is_no_file_is_refused(tmp_path, child, cause):
    with pytest.raises(InputError, match=f"^notes {cause}"):
        read_chain_file(tmp_path / child, "notes", 1000)


def test_a_text_file_keeps_its_margins(read):
    assert read(b"\r\nQuestion: ", reader=read_text_file) == "\nQuestion: "


def test_pasted_text_is_tidied_but_keeps_control_tokens():
    text = check_chain_text("\r\n\x1b[32m<image>\x1b[0m\r\n<|im_end|> \ud83d \n", "The chain", 100)
    assert text == "<image>\n<|im_end|> \ufffd"


@pytest.mark.parametrize(("text", "cause"), [("\u200b ", "empty"), ("\0", "binary"), ("abcd", "3")])
def test_unusable_pasted_text_is_refused(text, cause):
    with pytest.raises(InputError, match=f"^The chain .*{cause}"):
        check_chain_text(text, "The chain", 3)

import pytest

from tests.support.files import text_picture
from vlm_demo.core.errors import InputError
from vlm_demo.ui.assets import load_examples


def test_an_operators_examples_replace_ours_on_every_tab(tmp_path):
    text_picture("1").save(tmp_path / "a.png")
    listing = tmp_path / "examples.toml"
    listing.write_text('[[chat]]\nfile = "a.png"\nquestion = "Why?"')
    assert [(e.file, e.question) for e in load_examples("chat", listing)] == [
        (tmp_path / "a.png", "Why?")
    ]
    assert load_examples("reason", listing) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "does not exist"),
        ("[[chat", "not valid TOML"),
        ("[[chats]]", "double brackets"),
        ("[chat]", "double brackets"),
        ('[[chat]]\nfile = "a.png"', "number 1 .* needs a file and a question"),
        ('[[chat]]\nfile = 1\nquestion = "?"', "quotation marks"),
        ('[[chat]]\nfile = "a.png"\nquestion = "?"\nthumb = "b"', "“thumb”"),
        ('[[chat]]\nfile = "a.png"\nquestion = "?"', "a.png, which is not a file"),
    ],
)
def test_a_faulty_list_of_examples_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "examples.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_examples("chat", tmp_path / "examples.toml")

import pytest
from markdown_it import MarkdownIt

from vlm_demo.history.record import Record, Section


@pytest.mark.parametrize(
    "text",
    ["<img src=x>", "![a](http://127.0.0.1/a)", "# Summary", "```\nopen", "a\n===", "$5 **b**"],
)
def test_text_is_exported_unchanged_and_cannot_run_or_forge_a_heading(text):
    outline = Section("Run <b>", text, ("<i>note</i>",), (Section("Next"),))
    markdown = Record(outline, {}).as_markdown()
    html = MarkdownIt().render(markdown)
    assert text in markdown
    assert (html.count("<h1>"), html.count("<h2>")) == (1, 1)
    assert not any(tag in html for tag in ("<img", "<b>", "<i>"))

"""A transcribed page's tables and formulas render, and nothing in it runs or is fetched."""

from vlm_demo.ui.evidence import mark_not_found
from vlm_demo.ui.tabs.transcribe.view import transcript_html
from vlm_demo.ui.widgets.markdown import render_markdown


def test_an_html_table_keeps_its_spans_and_the_text_around_it():
    html = transcript_html(
        '# Title\n<table>\n\n<tr><th colspan="2" rowspan=3>A &amp; B</th></tr></table>\n*after*'
    )
    assert "<h1>Title</h1>" in html and "<em>after</em>" in html
    assert '<th colspan="2" rowspan="3">A &amp; B</th>' in html
    assert "\n" not in html


def test_a_table_keeps_nothing_that_runs_fetches_or_acts():
    html = transcript_html(
        '<table background="a.png"><tr><td style="background:url(a.png)" onclick="f()" title="t"'
        ' colspan="x"><img src="a.png"><script>f()</script><a href="a.html">kept</a>'
        '<button data-action="remove"></button></td></tr></table>\n\n![figure](a.png)'
    )
    assert html == "<table><tbody><tr><td>kept</td></tr></tbody></table><p>![figure](a.png)</p>"


def test_fenced_nested_and_unfinished_tables_are_whole():
    nested = "<table><tr><td><table><tr><td>in</td></tr></table></td><td>out</td></tr></table>"
    html = transcript_html(f"```html\n{nested}\n```\nthen <table><tr><td>cut")
    assert html.count("<table>") == html.count("</table>") == 3
    assert "<td>out</td>" in html and "<p>then</p>" in html and "`" not in html


def test_formulas_in_cells_render_and_money_does_not():
    html = transcript_html(r"<table><tr><td>\(x^2\)</td><td>$5 to $6</td></tr></table>")
    assert html.count('class="formula"') == 1 and "<td>$5 to $6</td>" in html


def test_breaks_and_superscripts_render_and_other_tags_show():
    html = transcript_html("|a<br>b|\n|-|\n|m<sup>2</sup>|\n\nThe <table> tag, `<br>`, <sub>open")
    assert "a<br>b" in html and "m<sup>2</sup>" in html
    assert "&lt;table&gt; tag, <code>&lt;br&gt;</code>, &lt;sub&gt;open" in html


def test_marking_numbers_spares_tags_entities_formulas_and_longer_numbers():
    html = mark_not_found(render_markdown("10. It's 10\nnot 100, $x=10$, page 10"), ["10", "27"])
    assert html.count("not-found") == 1 and "&#10;" in html and '<li value="10">' in html

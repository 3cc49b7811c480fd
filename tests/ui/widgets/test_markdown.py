import re
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlm_demo.ui.widgets.markdown import plain, render_markdown

SAFE_TAG = re.compile(r"p|br|hr|em|strong|s|code|pre|a|[uo]l|li|blockquote|span|h\d")
TABLE_TAG = re.compile(r"table|thead|tbody|t[rhd]")


def shown(text):
    return unescape(re.sub(r"<[^>]*>", "", render_markdown(text))).strip()


def formulas(text):
    return re.findall("[\ue000\ue002](.*?)[\ue001\ue003]", unescape(render_markdown(text)), re.S)


@pytest.mark.parametrize(
    "text",
    [
        "from $1,200 to $3,400",
        "$5-$10, or US$20/$30",
        "5$ here and 10$ there",
        "it was $5 and then 6$",
        "rated $$ for lunch and $$ for dinner",
        "<total> is 5",
        "<b>bold</b> <script>alert(1)</script> &lt;",
        "![chart](http://127.0.0.1/x.png)",
        "2*3*4 = 24 and 2**3**1 = 8",
        "42.",
        "from $1,200 to $3,400; 5$ or 6$",
        "$5–$ 6, $10*2=$ 20, rated $$ - $$$",
        "***-**-1234 and **** 5678",
        r"C:\Users\_x\*.txt, \\server\share and __init__.py",
        "- 5%",
        "# 12345",
        r"$\frac{x$",
        "|a|b|\n|-|-|\n|1|2|$6|",
        "> 50%",
        "[1]: the first source",
        "\ufffd 闫聪帮助🙂",
    ],
)
def test_text_is_shown_as_written(text):
    assert shown(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("so $x_1 * y_2 * z$ holds", ["x_1 * y_2 * z"]),
        (r"costs $5, and $\frac{a}{b}$ of $20", [r"\frac{a}{b}"]),
        (r"\(a<b\) and \[c^2\] and $$d$$", [r"a\lt b", "c^2", "d"]),
        ("Sum:\n$$\na\n- b\n=\nc\n$$\nDone", [" a - b = c "]),
        ("1. Step\n   \\[\n   x = 1\n   \\]", ["    x = 1    "]),
        ("$x = 15% + y$", [r"x = 15\% + y"]),
        ("`$x$` and\n```\n$$y$$\n```", []),
        ("\ue000typed marks\ue001", []),
    ],
)
def test_formulas_are_marked_for_the_browser(text, expected):
    assert formulas(text) == expected


def test_markdown_renders():
    html = render_markdown("**Total** *now*\n\n1. one\n\n|a|b|\n|-|-|\n|1|2|")
    assert all(tag in html for tag in ("<strong>Total", "<em>now", '<li value="1">one', "<td>2"))


def test_a_list_keeps_the_numbers_that_were_written():
    html = render_markdown("2019. It rose.\n2021. It fell.")
    assert re.findall(r'value="(\d+)"', html) == ["2019", "2021"]


def test_code_keeps_its_indentation_on_one_line_of_html():
    html = render_markdown("```\nif a:\n\tb\n```")
    assert "\n" not in html
    assert "if a:\n\tb" in unescape(html)


PIECES = [*'$\\[]()<>*`!|-#\n "x1.', "$$", "<img src=x>", "javascript:", "![a](b)", "```", "\n\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_no_text_makes_an_unsafe_tag(text):
    html = render_markdown(text)
    tags = re.findall(r"</?(\w+)", html)
    assert all(SAFE_TAG.fullmatch(tag) or TABLE_TAG.fullmatch(tag) for tag in tags)
    assert 'href="javascript' not in html
    assert unescape(plain(text)) == text

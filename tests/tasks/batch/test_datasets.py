import json
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_demo.core.errors import InputError
from vlm_demo.tasks.batch.finding import open_dataset, uploaded_dataset
from vlm_demo.tasks.batch.rows import Columns, Media

SEEDED = settings(derandomize=True, deadline=None, max_examples=50, database=None)
CLEAN = 'image,question,answer\na.png,"Café, or tea?",12.5\nb.png,Which?,007\n'
EXPECTED = [(1, ["a.png"], "Café, or tea?", ("12.5",)), (2, ["b.png"], "Which?", ("007",))]
RECORDS = [
    {"image": "a.png", "question": "Café, or tea?", "answer": 12.5},
    {"Image": "b.png", "Question": "Which?", "Answer": "007"},
]


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(open_dataset(str(folder / name), None, None).rows())


def described(folder, records, **entry):
    (folder / "d.json").write_text(json.dumps(records))
    (folder / "dataset_info.json").write_text(json.dumps({"d": {"file_name": "d.json", **entry}}))
    return list(open_dataset("d", folder, None).rows())


FORMS = {
    "clean.csv": CLEAN,
    "marked.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "excel.csv": (
        "sep=;\r\nQuestion;;;\r\n;;;\r\n IMAGE ;Question;Answer;\r\n"
        "a.png;Café, or tea?;12,5;\r\n;;;\r\n\r\nb.png;Which?;007;\r\n"
    ).encode("utf-8-sig"),
    "unicode.txt": "image\tquestion\tanswer\na.png\tCafé, or tea?\t12.5\nb.png\tWhich?\t007".encode(
        "utf-16"
    ),
    "braced title.csv": "{Draft} quiz,,\n" + CLEAN,
    "listing title.csv": (
        "Id, image, question, answer;;\n;;\nimage;question;answer\n"
        "a.png;Café, or tea?;12,5\nb.png;Which?;007\n"
    ),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
    "repeated.csv": CLEAN.replace("b.png", "image,question,answer\nb.png"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "pasted.csv": f"```csv\n{CLEAN}```\n",
    "pasted.jsonl": "```\n// two rows\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n```",
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "array.jsonl": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_a_table_gives_the_same_rows(tmp_path, name):
    rows = read(tmp_path, name, FORMS[name])
    assert [(row.id, row.files, row.question, row.labels) for row in rows] == EXPECTED


def test_a_bad_row_keeps_its_place_and_says_why(tmp_path):
    lines = (
        b'{"id": 0, "question": "\xc3\xa9\xc3\xa9"}\n{"que\n7\n{"id": "x"}\n{"question": "\\ud83d"}'
    )
    rows = read(tmp_path, "a.jsonl", lines)
    assert [row.id for row in rows] == [0, 2, 3, "x", 5]
    for row, cause in zip(rows[1:], ["Line 2", "object", "no question", "damaged"], strict=True):
        assert cause in row.problem
    assert "more cells" in read(tmp_path, "a.csv", CLEAN.replace('"', ""))[0].problem


def test_a_bad_row_keeps_what_could_be_read_of_it(tmp_path):
    [row] = read(tmp_path, "a.jsonl", '{"image": true, "question": "Who?", "answer": "Al"}')
    assert (row.question, row.labels, "path of a file" in row.problem) == ("Who?", ("Al",), True)


def test_a_long_cell_does_not_spoil_the_table(tmp_path):
    rows = read(tmp_path, "a.csv", f"question\n{'a' * 200_000}\nNext?\n")
    assert [len(row.question) for row in rows] == [200_000, 5]


def test_a_blank_cell_is_not_filled_from_a_column_with_a_like_name(tmp_path):
    table = "id,question_id,question,prompt,answer,label\n,x,Q,P,,charts\nb,y,,P,3,charts\n"
    unlabelled, unasked = read(tmp_path, "a.csv", table)
    assert (unlabelled.id, unlabelled.question, unlabelled.labels) == (1, "Q", ())
    assert "no question" in unasked.problem


@pytest.mark.parametrize(
    ("column", "cell", "labels"),
    [
        ("answers", '["a", 1.50]', ("a", "1.50")),
        ("Answers", str(["a, b", "it's"]), ("a, b", "it's")),
        ("answers", "['a' 'b']", ("a", "b")),
        ("answers", "[sic] a", ("[sic] a",)),
        ("answer", "[2019, 2020]", ("[2019, 2020]",)),
    ],
)
def test_a_cell_may_list_files_and_answers(tmp_path, column, cell, labels):
    table = f"images\tquestion\t{column}\n['a.png', 'b.png']\tQ\t{cell}\n"
    [row] = read(tmp_path, "a.tsv", table)
    assert (row.files, row.labels) == (["a.png", "b.png"], labels)


def test_a_file_may_be_in_either_column_and_a_row_with_none_is_pointed_out(tmp_path):
    rows = read(tmp_path, "a.csv", "Photo,PDF,Question\na.png,,Q\n,b.pdf,Q\n,,Q\n,,Q\n")
    assert [row.files for row in rows] == [["a.png"], ["b.pdf"], [], []]
    _, [note] = open_dataset(str(tmp_path / "a.csv"), None, None).survey()
    assert note.endswith("no file is named: row 3 and 1 more.")


def test_a_first_row_that_holds_names_of_columns_is_still_data(tmp_path):
    rows = read(tmp_path, "a.csv", "question,answer\nIs it id|image|label|file?,input\n")
    assert [(row.question, row.labels) for row in rows] == [
        ("Is it id|image|label|file?", ("input",))
    ]


@pytest.mark.parametrize(("cell", "is_pointed_out"), [("Own?", True), ("", False)])
def test_a_question_that_no_row_takes_is_pointed_out(tmp_path, cell, is_pointed_out):
    (tmp_path / "a.csv").write_text(f"image,question\na.png,Which?\nb.png,{cell}\n")
    _, notes = open_dataset(str(tmp_path / "a.csv"), None, "Mine?").survey()
    assert ["yours is not asked" in note for note in notes] == [True] * is_pointed_out


@pytest.mark.parametrize(
    ("delimiter", "cells", "labels"),
    [
        (";", "1,250|1.250|1 250|007|(7)|3 apples", "1.250|1250|1 250|007|(7)|3 apples"),
        (";", "-1.234,5|12,5 %|1,250", "-1234.5|12.5%|1.250"),
        (";", "12.5|1,250|1.250", "12.5|1,250|1.250"),
        (";", "1.250 kg|1,859 €|1.250 €|12,5 kg", "1250 kg|1.8590 €|1.250 €|12,5 kg"),
        ("\t", "1,250|1.250", "1,250|1.250"),
        ("\t", "1.250|12,5", "1250|12.5"),
    ],
)
def test_answers_are_read_by_the_tables_decimal_mark(tmp_path, delimiter, cells, labels):
    lines = [f"question{delimiter}answer", *(f"Q{delimiter}{cell}" for cell in cells.split("|"))]
    assert "|".join(row.labels[0] for row in read(tmp_path, "a.csv", "\n".join(lines))) == labels


@pytest.mark.parametrize(("label", "count"), [("1", 1), ("B", 0), ("dog", 0)])
def test_a_label_that_is_none_of_the_options_is_pointed_out(tmp_path, label, count):
    (tmp_path / "a.csv").write_text(f"image,question,A,B,answer\na.png,Q,cat,dog,{label}\n")
    _, notes = open_dataset(str(tmp_path / "a.csv"), None, None).survey()
    assert ["none of its options" in note for note in notes] == [True] * count


def test_further_answers_count_and_a_column_that_may_not_be_one_is_pointed_out(tmp_path):
    table = 'image,question,answer,Answer 2,answers,label\na.png,Q,x,y,"[""z""]",charts\n'
    assert read(tmp_path, "a.csv", table)[0].labels == ("x", "y", "z")
    _, [note] = open_dataset(str(tmp_path / "a.csv"), None, None).survey()
    assert note.startswith('Column "label" is not read, since "answer" is')


@pytest.mark.parametrize(
    "options",
    [
        {"A": "None", "B": 2, "C": None},
        {"option_a": "None", "option_b": 2},
        {"choices": ["None", 2]},
    ],
)
def test_options_follow_the_question(tmp_path, options):
    [row] = read(tmp_path, "a.jsonl", json.dumps({"question": "Q", **options}))
    assert (row.question, row.options) == ("Q\nA. None\nB. 2", {"A": "None", "B": "2"})


def test_a_file_in_a_second_column_is_pointed_out(tmp_path):
    rows = read(tmp_path, "a.csv", "image,pdf,filename,question\na.png,b.pdf,a.png,Q\n")
    assert [row.files for row in rows] == [["a.png"]]
    _, [note] = open_dataset(str(tmp_path / "a.csv"), None, None).survey()
    assert note.startswith('Column "pdf" is not read')


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'image,question\na.png,"Open\nb.png,Next\n', "from line 2"),
        ("a.csv", "a.png,What?\n", "header row"),
        ("a.csv", "question,Question\na,b\n", "two columns"),
        ("a.json", '[\n{"question": "a"},\n{"question": "b', "at line 3"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.xlsx", b"PK\x03\x04", "damaged"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0", "password"),
        ("a.parquet", b"PAR1", "damaged"),
        ("a.zip", b"PK\x03\x04", "damaged"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as .xlsx"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_trusted_is_refused(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


def test_damage_far_down_a_table_is_found_on_opening_it(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"question\r\n" + "Café?\r\n".encode() * 50_000 + b"Caf\xe9?")
    with pytest.raises(InputError, match=r"a\.csv is not valid UTF-8 at line 50002"):
        open_dataset(str(tmp_path / "a.csv"), None, None)


def test_alpaca_joins_prompt_and_query_after_its_history(tmp_path):
    record = {"instruction": "Add", "input": "1 2", "output": "3", "h": [["Hi", "Yo"]], "s": "Sum"}
    [row] = described(tmp_path, [record], columns={"history": "h", "system": "s"})
    assert [turn.text for turn in row.turns] == ["Hi", "Yo", "Add\n1 2"]
    assert (row.system, row.labels) == ("Sum", ("3",))
    [row] = described(tmp_path, [record], columns={"prompt": "instruction"})
    assert (row.question, len(row.turns), row.system) == ("Add", 1, "")


def test_sharegpt_puts_each_file_at_its_placeholder(tmp_path):
    def record(*texts, roles="suaua", **more):
        return {"m": [{"r": r, "c": c} for r, c in zip(roles, texts, strict=False)], **more}

    tags = {"role_tag": "r", "content_tag": "c"}
    tags |= {"user_tag": "u", "assistant_tag": "a", "system_tag": "s"}
    records = [
        record("Be brief", "<image>\nWho?", "Al", "And<video>?", "Bo", i="a", v=[["1", "2"]]),
        record("", "<image><image>Who?", "Al", i=["a"]),
        record("Who?", "Who?", roles="uu"),
    ]
    columns = {"messages": "m", "images": "i", "videos": "v"}
    good, short, odd = described(
        tmp_path, records, formatting="sharegpt", columns=columns, tags=tags
    )
    assert [turn.parts for turn in good.turns] == [
        (Media(("a",)), "Who?"),
        ("Al",),
        ("And", Media(("1", "2"), is_frames=True), "?"),
    ]
    assert (good.system, good.labels) == ("Be brief", ("Bo",))
    assert "2 <image> placeholders for 1 file" in short.problem
    assert "alternate" in odd.problem


def test_turns_are_recognised_without_an_entry(tmp_path):
    turns = [{"role": "USER ", "content": "Who?<image>"}, {"role": "assistant", "content": "Al"}]
    [row] = read(tmp_path, "a.json", json.dumps([{"messages": turns, "images": ["a.png"]}]))
    assert (row.question, row.files, row.labels) == ("Who?", ["a.png"], ("Al",))


def test_a_linked_folder_is_read_once(tmp_path):
    for name in ("set/own/a.png", "elsewhere/b.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    links = {"set/far": "elsewhere", "set/again": "set/own", "set/up": ".", "elsewhere/back": "set"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    rows = open_dataset(str(tmp_path / "set"), None, "Q").rows()
    assert [row.id for row in rows] == ["far/b.png", "own/a.png"]


def test_a_folder_gives_its_pictures_in_order_and_tells_of_the_rest(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.PDF", "a.png", "._a.png", "notes.docx", "sub/c.jpg"):
        (tmp_path / name).touch()
    dataset = open_dataset(str(tmp_path), None, "What?")
    assert [row.id for row in dataset.rows()] == ["a.png", "b.PDF", "sub/c.jpg"]
    assert "notes.docx" in dataset.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_memory_does_not_follow_the_size_of_a_table(tmp_path, name):
    question = "word " * 1000
    line = question if name == "a.csv" else json.dumps({"question": question})
    start, gap, end = {"a.json": "[,]", "a.jsonl": ["", "\n", ""]}.get(
        name, ["question\n", "\n", ""]
    )
    (tmp_path / name).write_text(start + gap.join([line] * 500) + end)
    tracemalloc.start()
    total, _ = open_dataset(str(tmp_path / name), None, None).survey()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 500
    assert peak < 1_500_000


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("/x/a.png", "outside"),
        ("../a.png", "outside"),
        ("C:\\x\\a.png", "outside"),
        ("file:///x/a.png", "address"),
        ("beside.png", "not uploaded"),
        ("one/b.png", "name of another"),
    ],
)
def test_an_uploaded_table_reaches_only_uploads(tmp_path, name, cause):
    (tmp_path / "beside.png").touch()
    (tmp_path / "t").write_text(f"image,question\n{name},Q\ntwo/b.png,Q\nimages\\A.png,Q\n")
    files = {name: lambda: tmp_path / "stored" for name in ("a.png", "b.png")}
    dataset = uploaded_dataset({"t.csv": tmp_path / "t"}, files, None)
    assert dataset.locate("images\\A.png") == tmp_path / "stored"
    with pytest.raises(InputError, match=cause):
        dataset.locate(name)


WORDS = st.sampled_from(
    [
        *Columns().keys,
        "from",
        "value",
        "human",
        "gpt",
        "<image>",
        "<video>",
        "[",
        "[1]",
        "a.png",
        "",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)
PIECES = [
    *(bytes([c]) for c in b'{}[]",;:\t\r\n \\1\0\xff\xe9'),
    b"\xff\xfe",
    b"image",
    b"question",
]


@pytest.mark.slow
@SEEDED
@given(
    st.dictionaries(WORDS, VALUES, max_size=6),
    st.sampled_from([Columns(), Columns("alpaca", {"images": "image"}), Columns("sharegpt")]),
)
def test_any_record_is_a_question_or_a_problem(record, shape):
    row = shape.row(record, 1, None)
    assert row.problem or row.turns[-1].role == "user"


@pytest.mark.slow
@SEEDED
@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["a.csv", "a.json", "a.jsonl"]))
def test_any_bytes_are_read_or_refused_with_a_cause(tmp_path_factory, pieces, name):
    with suppress(InputError):
        rows = read(tmp_path_factory.getbasetemp(), name, b"".join(pieces))
        assert all(row.problem or row.turns for row in rows)


@pytest.mark.slow
@SEEDED
@given(st.lists(st.text('aé"\\]},\n😀', min_size=1), max_size=5), st.integers(1, 9))
def test_an_array_is_read_alike_wherever_its_chunks_end(tmp_path_factory, answers, chunk):
    records = [{"id": 10**n, "question": "Q", "answer": f"<{a}>"} for n, a in enumerate(answers)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vlm_demo.core.text.CHUNK_BYTES", chunk)
        rows = read(tmp_path_factory.getbasetemp(), "chunks.json", json.dumps(records, indent=1))
    assert [(row.id, *row.labels) for row in rows] == [(r["id"], r["answer"]) for r in records]


def test_numbered_answers_in_any_order_come_before_a_label_column(tmp_path):
    (row,) = read(tmp_path, "a.csv", "question,answer2,answer1,label\nWhich?,b,a,easy\n")
    assert (set(row.labels), row.unread) == ({"a", "b"}, (("label", "answer1"),))

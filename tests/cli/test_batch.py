import base64
import csv
import gc
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.support.fake_server import HANG, fake_server, says
from tests.support.files import text_picture, write_pdf, write_video
from tests.support.hosting import eventually
from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.backends.local.machine.hardware import Hardware
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.errors import BusyError, InputError, ModelError
from vlm_demo.core.settings import Settings
from vlm_demo.documents.documents import Documents
from vlm_demo.runtime import Runtime

RELEASED = Path(__file__).with_name("released_batch")  # as earlier releases left them
QUICK = ("--detail", "low", "--engine", "reference", "--dtype", "float32")


def number_in(request):
    return "".join(re.findall(r"Q(\d+)", prompt_of(request))[-1:]) or "White"


@pytest.fixture
def model(model):
    model.script = number_in
    return model


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    text_picture("a", (96, 64)).save("set/a.png")
    lines = (f"r{n},a.png,Q{n}?,{n}\n" for n in range(6))
    Path("set/t.csv").write_text("id,image,question,answer\n" + "".join(lines))
    return Path("set/t.csv")


@pytest.fixture(autouse=True)
def still_clock(monkeypatch):
    """So that two runs write the same bytes."""
    clock = SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda _: None)
    monkeypatch.setattr("vlm_demo.tasks.batch.runner.time", clock)


@pytest.fixture
def batch(command, model):
    def run(*flags, dataset="set/t.csv"):
        return command("batch", dataset, "--out", "out.jsonl", "--model", "smolvlm-256m", *flags)

    return run


def written(key=None, name="out.jsonl"):
    rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
    return [row.get(key) for row in rows] if key else rows


def test_rows_run_together_and_are_written_in_order(batch, model):
    second_began = threading.Event()

    def script(request):
        if number_in(request) == "0":
            assert second_began.wait(20)
        else:
            second_began.set()
        yield f"{number_in(request)}."

    model.script = script
    report = json.loads(batch("--json").out)
    assert written("id") == [f"r{n}" for n in range(6)]
    assert written("predict") == [f"{n}." for n in range(6)]
    assert (report["scored"], report["scores"]["exact"]) == (6, 100)


def test_each_row_has_its_score_by_the_latest_metric(batch, table, model):
    def scores(*flags):
        assert batch("--out", "out.csv", *flags).status == 0
        lines = Path("out.csv").read_text("utf-8-sig").splitlines()
        return [row["score"] for row in csv.DictReader(lines)]

    table.write_text("question,answer\nQ2008?,2010\nQ1?,\nQ25?,25%\n")
    assert scores("--max-samples", 2) == ["0.0", ""]
    assert scores("--metric", "relaxed") == ["100.0", "", "0.0"]
    assert scores() == ["0.0", "", "100.0"]
    assert len(model.requests) == 3


@pytest.mark.parametrize("text", ["question;answer\nQ1250?;1,250", "question,answer\nQ1250?,1.250"])
def test_an_ambiguous_label_that_costs_a_point_is_named(batch, table, text):
    table.write_text(text)
    assert "row 1's was read as 1.25, not 1250" in batch().out


def test_a_picture_and_a_question_go_as_ask_sends_them(batch, model, command):
    batch("--max-samples", 1, "--instruction", "Be brief.")
    command("ask", "set/a.png", "-q", "Q0?\nBe brief.", "--model", "smolvlm-256m")
    assert model.requests[0] == model.requests[1]
    assert written("prompt") == ["[user]<picture>Q0?\nBe brief."]


def test_placeholders_keep_their_places_under_llamafactorys_flags(command, model):
    write_video(Path("set/v.mp4"), ["a"])
    texts = ["Is <image> in <video>?", "No", "Q7, in <video>?", "7"]
    turns = [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)]
    record = {"conversations": turns, "images": ["a.png"], "videos": ["v.mp4", ["a.png"] * 2]}
    Path("set/d.json").write_text(json.dumps([record]))
    columns = {"images": "images", "videos": "videos"}
    entry = {"file_name": "d.json", "formatting": "sharegpt", "columns": columns}
    Path("set/dataset_info.json").write_text(json.dumps({"d": entry}))
    flags = "--dataset d --dataset_dir set --model_name_or_path smolvlm-256m --save_name=out.jsonl"
    flags += " --max_new_tokens 9 --top_k 5 --top_p 0.7 --max_samples 1 --default_system Hi"
    assert command("batch", *flags.split()).status == 0
    assert re.fullmatch(
        r"\[system]Hi\n\[user]Is <picture> in (<frame>)+\?\n\[assistant]No\n"
        r"\[user]Q7, in <frame><frame>\?",
        written("prompt")[0],
    )
    sampling = model.requests[0].sampling
    assert (sampling.max_tokens, sampling.top_k, sampling.top_p) == (9, 5, 0.7)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--template gemma3", "own chat template"),
        ("--vllm_config {}", "--server"),
        ("--shard 0/2", "from 1 to N"),
        ("--metric f1", "not a metric"),
        ("--fields a --mode reason", "direct mode"),
        ("--chains 3", "--mode reason"),
        ("--pages first", "like 1,3-5"),
        ("--pages 5-3", "backwards"),
        ("--out -", "a file's name"),
        ("--out set", "not a file"),
        ("--out /proc/out.jsonl", "cannot be written"),
        ("--out table.xls", "ends in .csv"),
        ("--fields a --schema s.json", "not both"),
        ("--fields notes", "its own column"),
        ("--out set/t.csv", "says that this command wrote it"),
    ],
)
def test_what_cannot_be_done_is_one_line_with_advice(batch, table, flags, advice):
    before, result = table.read_bytes(), batch(*flags.split())
    assert (result.status, result.err.count("\n"), table.read_bytes()) == (2, 1, before)
    assert advice in result.err


def test_a_summariser_without_reason_mode_is_pointed_out(batch):
    assert "not used without --mode reason" in batch("--summary-model", "smolvlm-500m").err


def test_shards_share_out_the_first_rows(batch):
    for n in (1, 2):
        batch("--shard", f"{n}/2", "--max-samples", 5, "--out", n)
    assert (written("id", "1"), written("id", "2")) == (["r0", "r2", "r4"], ["r1", "r3"])


@pytest.mark.parametrize(
    ("name", "tear"),
    [
        ("out.jsonl", lambda b: b),
        ("out.jsonl", lambda b: b[:-9]),
        ("out.csv", lambda b: b[:-9] + bytes(9)),
    ],
)
def test_a_rerun_mends_a_torn_line_and_asks_only_the_rest(batch, model, name, tear):
    whole = batch("--out", f"whole-{name}")
    batch("--out", name, "--max-samples", 3)
    Path(name).write_bytes(tear(Path(name).read_bytes()))
    with Path(f"{name}.vlm-demo").open("a") as journal:
        journal.write('\n{"key": "4", "rec')
    model.requests.clear()
    assert batch("--out", name).out == whole.out
    assert sorted(map(number_in, model.requests)) == ["3", "4", "5"]
    assert batch("--out", name).out == whole.out
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


@pytest.mark.parametrize(
    "flags", ["--model smolvlm-500m", "--temperature 1", "--mode reason", "--shard 1/2", "-q Hi"]
)
def test_a_rerun_with_other_settings_is_refused(batch, flags):
    batch("--max-samples", 2)
    result = batch(*flags.split())
    assert (result.status, len(written())) == (2, 2)
    assert f"({flags.split()[0].replace('-q', 'question').lstrip('-')})" in result.err


def test_a_rerun_on_another_kind_of_device_is_refused(batch, monkeypatch):
    monkeypatch.setattr(ModelPool, "hardware", Hardware("cuda", True))
    batch("--max-samples", 2)
    monkeypatch.setattr(ModelPool, "hardware", Hardware("cpu", True))
    result = batch()
    assert (result.status, len(written())) == (2, 2)
    assert "(device)" in result.err


@pytest.mark.parametrize("name", ["set/t.csv", "set/a.png", "out.jsonl"])
def test_a_rerun_is_refused_once_a_file_has_changed(batch, name):
    batch("--max-samples", 2)
    Path(name).write_bytes(Path(name).read_bytes().replace(b"Q1?", b"Q9?") + b"my own line\n")
    before = Path("out.jsonl").read_bytes()
    assert (batch().status, Path("out.jsonl").read_bytes()) == (2, before)


@pytest.mark.parametrize(
    ("name", "line", "rows"), [("out.jsonl", b'{"id": "mine"}', 3), ("out.csv", b"mine", 6)]
)
def test_a_line_added_without_a_newline_is_an_edit_too(batch, name, line, rows):
    batch("--out", name, "--max-samples", rows)
    Path(name).write_bytes(edited := Path(name).read_bytes() + line)
    result = batch("--out", name)
    assert (result.status, Path(name).read_bytes()) == (2, edited)
    assert "was changed" in result.err


def test_half_a_row_is_dropped_only_where_a_row_is_still_to_come(batch):
    for rows, status in ((3, 0), (6, 2)):
        batch("--max-samples", rows)
        Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes() + b'{"id": "r')
        assert batch().status == status


def asked(model):
    numbers = sorted(map(number_in, model.requests))
    model.requests.clear()
    return "".join(number for number in numbers if number != "White")


def test_a_rerun_asks_the_failed_rows_once_their_causes_are_mended(batch, model, table):
    name = "out.csv"
    Path("set/cut.png").write_bytes(Path("set/a.png").read_bytes()[:60])
    write_pdf(Path("set/locked.pdf"), ["Text"], password="pw")
    text = table.read_text()
    for row, file in {"r0": "gone.png", "r2": "cut.png", "r3": "locked.pdf", "r4": "typo"}.items():
        text = text.replace(f"{row},a.png", f"{row},{file}")
    table.write_text(text)
    first = batch("--out", name, "--max-samples", 5)
    assert (first.status, asked(model), "--password" in first.err) == (2, "1", True)
    Path(name).chmod(0o600)

    for file in ("gone.png", "cut.png"):
        shutil.copy("set/a.png", f"set/{file}")
    assert (batch("--out", name, "--password", "pw").status, asked(model)) == (2, "0235")
    table.write_text(text.replace("typo", "a.png"))
    last = batch("--out", name)
    assert (last.status, asked(model), Path(name).stat().st_mode & 0o777) == (0, "4", 0o600)
    assert batch("--out", f"whole-{name}", "--password", "pw").out == last.out
    assert Path(name).read_bytes() == Path(f"whole-{name}").read_bytes()


def test_rows_that_the_model_always_fails_exit_1_and_hold_up_no_others(batch, model, table):
    table.write_text("question\n" + "".join(f"Q{n}?\n" for n in range(14)))
    bad = {str(n) for n in range(0, 12, 2)}
    model.script = lambda r: [ModelError("No memory.") if number_in(r) in bad else number_in(r)]
    assert batch("--max-samples", 12).status == 1
    bad.remove("10")
    assert batch().status == 1
    assert written("predict") == ["" if str(n) in bad else str(n) for n in range(14)]


@pytest.mark.parametrize("step", range(6))
def test_a_kill_at_any_write_of_a_retry_loses_and_doubles_nothing(batch, model, monkeypatch, step):
    model.script = lambda r: [InputError("No.") if number_in(r) in ("0", "2") else number_in(r)]
    batch("--max-samples", 4)
    model.script, moments = number_in, []

    def photograph(descriptor):
        moments.append({path: path.read_bytes() for path in Path().glob("out.jsonl*")})

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        batch()
    whole = Path("out.jsonl").read_bytes()
    for path, content in moments[step].items():
        path.write_bytes(content)
    assert written("id") == [f"r{n}" for n in range(len(written()))] and len(written()) >= 4
    model.requests.clear()
    assert (batch().status, Path("out.jsonl").read_bytes()) == (0, whole)
    assert asked(model) == ["245", "45", "45", "45", "5", ""][step]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_run_of_the_first_release_continues(batch, model, monkeypatch, name):
    """It had read four rows of a Windows-1252 table, and the second lacked its picture."""
    monkeypatch.setattr(ModelPool, "hardware", Hardware("cpu", True))
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    before = Path(name).read_bytes().splitlines()
    assert "not valid UTF-8 at line 2" in batch("--out", name, dataset="t.csv").err
    Path("t.csv").write_text(Path("t.csv").read_text("cp1252"), "utf-8")
    shutil.copy("a.png", "gone.png")
    result = batch("--out", name, dataset="t.csv")
    assert (result.status, asked(model)) == (0, "145")
    assert result.out.startswith("6 rows, 6 scored")
    assert len(set(before) - set(Path(name).read_bytes().splitlines())) == 1


def test_rows_that_the_first_release_asked_without_options_are_asked_again(
    batch, model, monkeypatch
):
    monkeypatch.setattr(ModelPool, "hardware", Hardware("cpu", True))
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    result = batch("--out", "choices.jsonl", dataset="choices.tsv")
    assert (result.status, asked(model)) == (0, "1"), result.err
    assert ["A. None" in text for text in written("prompt", "choices.jsonl")] == [False, True]


def test_a_scored_run_and_a_run_of_fields_with_a_first_journal_continue(batch, model, monkeypatch):
    monkeypatch.setattr(ModelPool, "hardware", Hardware("cpu", True))
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    before = Path("scored.csv").read_bytes()
    assert (batch("--out", "scored.csv", dataset="split.csv").status, asked(model)) == (0, "2")
    assert Path("scored.csv").read_bytes() == before + b"3,a.png,Q2?,2,2,100.0,,\r\n"

    Path("two").mkdir()
    for name in "ac":
        shutil.copy("a.png", f"two/{name}.png")
    write_pdf(Path("two/b.pdf"), ["Total 7"])
    model.script = lambda request: '{"total": "7"}'
    for _ in range(2):
        assert batch("--out", "fields.csv", "--fields", "total", dataset="two").status == 0
    lines = Path("fields.csv").read_text("utf-8-sig").split()
    assert (lines[1:], len(model.requests)) == (["a.png,5,,", "b.pdf,7,,", "c.png,5,,"], 1)


def test_a_vlmevalkit_table_shows_its_pictures_and_options_and_scores_letters(batch, model):
    picture = base64.b64encode(Path("set/a.png").read_bytes()).decode()
    Path("m.tsv").write_text(
        "index\thint\tquestion\tA\tB\tC\tanswer\timage\timage_path\n"
        "1007\t\tQ1?\tTwo\tNone\t\tB\t7\t7.jpg\n"
        f"7\tCount.\tQ2?\tNone\tTwo\t\tA\t{picture}\t7.jpg\n"
        f"8\t\tQ3?\tNone\tTwo\tSix\tC\t{[picture] * 2}\t\n"
    )
    model.script = lambda r: {"1": "Answer: B", "2": "None.", "3": "B. Two"}[number_in(r)]
    result = batch("--json", dataset="m.tsv")
    assert (result.status, written("id")) == (0, ["1007", "7", "8"])
    assert [prompt.count("<picture>") for prompt in written("prompt")] == [1, 1, 2]
    assert written("prompt")[1] == (
        "[user]<picture>Hint: Count.\nQ2?\nA. None\nB. Two\n"
        "Answer with the letter of the right option."
    )
    assert json.loads(result.out)["scores"]["match"] == 66.67


def describe(**entries):
    for name, first in zip(entries, (0, 5), strict=False):
        rows = [{"instruction": f"Q{n}?"} for n in range(first, first + 5)]
        Path(f"set/{name}.json").write_text(json.dumps(rows))
        entries[name] |= {"file_name": f"{name}.json"}
    Path("set/dataset_info.json").write_text(json.dumps(entries))


def test_max_samples_caps_each_dataset_and_may_be_raised(batch, model):
    describe(a={}, b={})
    batch("--dataset-dir", "set", "--max_samples", 2, dataset="a,b")
    assert (written("id"), asked(model)) == ([1, 2, 6, 7], "0156")
    batch("--dataset-dir", "set", "--max_samples", 3, dataset="a,b")
    assert (written("predict"), asked(model)) == (list("012567"), "27")
    assert batch("--dataset-dir", "set", "--max_samples", 2, dataset="a,b").status == 2


def test_num_samples_draws_the_same_rows_every_time(batch, model):
    describe(a={"num_samples": 3}, b={"num_samples": 9})
    batch("--dataset-dir", "set", "--max_samples", 2, dataset="a,b")
    assert len(first := asked(model)) == 4
    batch("--dataset-dir", "set", dataset="a,b")
    assert written("predict") == sorted(first + asked(model)) == list("23456789")


@pytest.fixture(scope="module")
def llava():
    with Runtime(Settings()) as runtime:
        yield runtime.pool.backend(str(miniature("llava")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "flags", "opening"),
    [
        ("a --dataset-dir set", "", "A chat between a curious user"),
        ("a --dataset-dir set", "--system Mine", "Mine"),
        ("set/t.csv", "--template llava", "A chat between a curious user"),
        ("set/t.csv", "", ""),
    ],
)
def test_llava_gets_llamafactorys_system_prompt(command, llava, model, dataset, flags, opening):
    describe(a={})
    model.prepare = llava.prepare
    assert (
        command("batch", *f"{dataset} {flags} --out out.jsonl --max-samples 1".split()).status == 0
    )
    system = written("prompt")[0].removeprefix("<s>").partition("USER:")[0].strip()
    assert system[:29] == opening


def test_a_second_run_on_one_output_is_refused(batch):
    with FileLock(".out.jsonl.lock"):
        assert "Another run" in batch().err


def test_a_bad_row_is_written_with_its_cause(batch, model, table):
    table.write_text(table.read_text().replace("r1,a.png", "r1,gone.png"))
    faults = {"2": ModelError("Out of memory."), "3": InputError("Refused.")}
    model.script = lambda request: [faults.get(number_in(request), number_in(request))]
    result = batch()
    assert "gone.png does not exist" in written("error")[1]
    assert written("error")[2:] == ["Out of memory.", "Refused.", None, None]
    assert (result.status, result.out.splitlines()[0]) == (
        2,
        "6 rows, 3 scored, 3 failed and not scored",
    )
    assert "With failed rows counted as wrong, Match is 50.0." in result.out


def test_even_a_quick_run_tells_its_time_left_and_leaves_no_lock(batch):
    assert re.search(r"1 of 6 rows · about \d+ s left", batch().err)
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.jsonl", "out.jsonl.vlm-demo"]


def test_nothing_of_a_rows_picture_outlasts_the_row(batch, model, table):
    for n in range(4):
        text_picture(str(n), (97, 61)).save(f"set/{n}.png")
    table.write_text("image,question\n" + "".join(f"{n}.png,Q{n}?\n" for n in range(4)))
    pictures, alive = [], []

    def script(request):
        del model.requests[:-1], model.streams[:]
        pictures.append(weakref.ref(request.turns[0].parts[0].image))
        if len(pictures) == 4:
            gc.collect()
            alive.extend(picture() is not None for picture in pictures)
        return number_in(request)

    model.script = script
    assert (batch("--concurrency", 1).status, alive) == (0, [False, False, False, True])


def test_the_text_of_documents_that_the_run_has_left_behind_is_dropped(batch, model, monkeypatch):
    monkeypatch.setattr("vlm_demo.tasks.batch.runner._RECENT_DOCUMENTS", 2)
    held, close = [], Documents.close
    monkeypatch.setattr(Documents, "close", lambda self: (held.extend(self._known), close(self)))
    Path("pdfs").mkdir()
    for n in range(4):
        write_pdf(Path(f"pdfs/{n}.pdf"), [f"Page of document {n}"])
    assert (batch("-q", "Q1?", dataset="pdfs").status, len(held)) == (0, 2)


def test_a_run_with_no_answer_fails_and_is_tried_afresh(batch):
    Path("set/a.png").rename("away.png")
    assert batch().status == 2
    Path("away.png").rename("set/a.png")
    assert (batch().status, written("error")) == (0, [None] * 6)


@pytest.mark.parametrize("error", [ModelError("It is down."), InputError("It takes no pictures.")])
def test_a_failing_model_stops_the_run_and_spoils_no_row(batch, model, error):
    model.script = lambda r: [number_in(r) if number_in(r) in ("0", "1") else error]
    result = batch()
    assert result.status and str(error) in result.err and "again to continue" in result.err
    assert written("predict") == ["0", "1"]
    model.script = number_in
    assert (batch().status, written("predict")) == (0, list("012345"))


def test_a_full_queue_is_waited_for(batch, model):
    refusals = [BusyError("Full.")]
    model.script = lambda request: [refusals.pop() if refusals else "0"]
    batch("--max-samples", 1)
    assert written("predict") == ["0"]


def test_fields_make_a_table_of_a_folder(batch, model):
    write_pdf(Path("set/b.pdf"), ["Total 5"])
    model.script = lambda r: '{"vendor": "=Acme", "total": "5"}' if "5" in prompt_of(r) else "{"
    batch("--fields", "vendor, total", "--out", "out.csv", dataset="set")
    header, failed, read = Path("out.csv").read_text("utf-8-sig").splitlines()
    assert header.startswith("id,file,vendor,total,error,notes,")
    assert read.startswith("b.pdf,b.pdf,'=Acme,5,,")
    assert failed.startswith("a.png,a.png,,,The model did not answer")
    assert json.loads(model.requests[0].sampling.json_schema)["required"] == ["vendor", "total"]


def test_fields_that_were_cut_short_are_retried_with_more_room(batch, model):
    model.script = lambda r: '{"a": "one two three"}' if number_in(r) == "1" else '{"a": "one"}'
    assert batch("--fields", "a", "--max-samples", 2, "--max-tokens", 3).status == 2
    assert batch("--fields", "a", "--max-samples", 2, "--max-tokens", 9).status == 0
    assert (written("a"), asked(model)) == (["one", "one two three"], "011")


def test_a_field_may_be_called_summary(batch, model):
    model.script = lambda request: '{"summary": "Tea"}'
    assert batch("--fields", "summary", "--max-samples", 1).status == 0
    assert written("summary") == ["Tea"]


def test_a_row_without_a_chain_counts_against_reasoning(batch, model):
    model.script = lambda request: "" if "step by step" in prompt_of(request) else "0"
    model.spec = ScriptedBackend(continues=False).spec
    report = json.loads(batch("--mode", "reason", "--max-samples", 1, "--json").out)
    [row] = written()
    assert (row["direct"], row["predict"], "no chain" in row["notes"][0]) == ("0", "", True)
    assert (report["failed"], report["reasoning"]["broken"]) == (0, 1)


def test_the_instruction_reaches_the_direct_answer_and_the_summary(batch, model):
    def script(request):
        prompt = prompt_of(request)
        assert ("Be brief." in prompt) != ("step by step" in prompt)
        if "step by step" in prompt:
            return "1. Look: No bars.\nFinal answer: 0"
        return "0\nThere are none." if "No bars" in prompt else "9."

    model.script, model.spec = script, ScriptedBackend(continues=False).spec
    result = batch("--mode", "reason", "--instruction", "Be brief.", "--max-samples", 1)
    [row] = written()
    assert (row["predict"], row["direct"], row["agree"]) == ("0", "9.", False)
    assert (row["chain"], row["summary"]) == ("Look: No bars.\nAnswer: 0", "0\nThere are none.")
    assert "fixed 1 and broke 0" in result.out


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_answers_of_an_unbroken_one(command, table):
    def reply(body):
        return says(re.search(r"Q(\d)", body["messages"][0]["content"][-1]["text"])[1])

    out = Path("out.jsonl")
    with fake_server() as server:
        server.replies = [reply, reply, HANG, reply]
        flags = ["batch", table, "--server", server.url]
        program = [sys.executable, "-m", "vlm_demo", *flags, "--out", out, "--concurrency", "1"]
        with subprocess.Popen(program) as process:
            try:
                eventually(lambda: out.exists() and out.read_bytes().count(b"\n") == 2)
                eventually(lambda: server.hanging)
            finally:
                process.kill()
        assert command(*flags, "--out", out).status == 0
        assert len(server.bodies) == 3 + 4
        assert command(*flags, "--out", "unbroken.jsonl").status == 0
    assert written("predict") == list("012345")
    assert [row | {"seconds": 0} for row in written()] == written(name="unbroken.jsonl")


@pytest.mark.slow
def test_rows_that_share_the_fast_engine_get_the_answers_of_lone_ones(command, table):
    lines = (f"a.png,{'Why so? ' * (n % 4)}Q{n}?\n" for n in range(8))
    table.write_text("image,question\n" + "".join(lines))
    flags = ["batch", table, "--model", miniature("qwen2_vl"), "--max-tokens", 8, "--detail", "low"]
    flags += ["--engine", "fast", "--dtype", "float32"]
    assert command(*flags, "--out", "out.jsonl", "--concurrency", 1).status == 0
    assert command(*flags, "--out", "together.jsonl", "--concurrency", 4).status == 0
    assert len(set(written("predict"))) > 1
    assert written() == written(name="together.jsonl")


@pytest.mark.slow
def test_a_model_that_knows_nothing_is_still_held_to_the_fields(command):
    flags = ["--model", miniature("qwen2_vl"), "--max-tokens", 1500, *QUICK]
    assert command("batch", "set", "--fields", "total", "--out", "out.jsonl", *flags).status == 0
    assert json.loads(written("predict")[0]) == {"total": written("total")[0]}


@pytest.mark.slow
def test_an_adapter_changes_the_answers_and_cannot_change_within_a_run(command, table):
    from tests.support.adapters import save_adapter

    base = miniature("qwen2_vl")
    flags = ["batch", table, "--model", base, "--max-tokens", 8, *QUICK]
    tuned = [*flags, "--adapter_name_or_path", "lora", "--out", "out.jsonl"]
    save_adapter(Path("lora"), base, strength=0.5)
    assert command(*flags, "--out", "base.jsonl", "--max-samples", 2).status == 0
    assert command(*tuned, "--max-samples", 2).status == 0
    assert written("predict") != written("predict", "base.jsonl")
    save_adapter(Path("lora"), base, strength=0.2)
    assert "other settings (adapter)" in command(*tuned).err

"""Runs, transcriptions and datasets, through the tabs' sessions and without a browser."""

import errno
import gc
import os
import shutil
import threading
import time
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.files import text_picture, write_pdf
from tests.support.miniatures import miniature
from tests.support.scripted import ScriptedBackend, prompt_of
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.limits import Limits
from vlm_demo.core.messages import Keyring
from vlm_demo.core.options import ChatOptions, Sampling
from vlm_demo.core.settings import load_settings
from vlm_demo.history.store import GoneError
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.batch.exports import export_dataset
from vlm_demo.tasks.batch.options import BatchOptions
from vlm_demo.tasks.extract.fields import parse_fields
from vlm_demo.tasks.stored.datasets import ANSWER, Contents
from vlm_demo.tasks.stored.field_sets import delete_field_set, field_sets, save_field_set
from vlm_demo.tasks.stored.marks import Marks
from vlm_demo.tasks.stored.runs import StoredRun
from vlm_demo.tasks.stored.transcriptions import StoredTranscription
from vlm_demo.ui.saved_work import Saving
from vlm_demo.ui.sidebar import delete_entry
from vlm_demo.ui.tabs.batch_session import BatchSession
from vlm_demo.ui.tabs.transcribe.session import TranscribeSession
from vlm_demo.ui.tabs.transcribe.view import download
from vlm_demo.ui.visitor import Sessions, end_visits
from vlm_demo.ui.widgets.controls import Click

FIRST, SECOND = BatchOptions("first"), BatchOptions("second")
HEADER = (
    "---\nprimary_language: en\nis_rotation_valid: true\nrotation_correction: 0\n"
    "is_table: false\nis_diagram: false\n---\n"
)


class Server:
    def __init__(self, runtime):
        self.runtime, self.saving = runtime, Saving(runtime)
        self.data, self.pages = runtime.settings.data_dir, []
        for kind in (StoredRun, StoredTranscription):
            self.saving.resume(kind)

    def page(self, kind=BatchSession, user="ada"):
        request = SimpleNamespace(username=user, session_hash="page", cookies={})
        sessions = Sessions(SimpleNamespace(unload=lambda _: None), lambda: kind(self.runtime))
        self.pages.append(session := sessions.get(request))
        session.shelf, session.close = self.saving.shelf(request), lambda: sessions.leave(request)
        return session

    def reopened(self, entry_id, kind=BatchSession):
        session = self.page(kind)
        session.open(entry_id)
        assert session.job is None or session.job.wait(60)
        return session

    def delete(self, session, entry_id):
        delete_entry(self.runtime, session.shelf, session.owner, entry_id)

    def kept(self):
        return {path: path.read_bytes() for path in self.data.rglob("*") if path.is_file()}


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:

        def serve(folder="data", model=("first", "second"), **settings):
            settings = load_settings(data_dir=tmp_path / folder, model=model, **settings)
            return Server(stack.enter_context(Runtime(settings, keep_copies=True)))

        yield serve


@pytest.fixture
def files(tmp_path):
    def files(*names):
        for name in names:
            text_picture(name, (64, 48)).resize((64 + len(name), 48)).save(tmp_path / name)
        return [str(tmp_path / name) for name in names]

    return files


@pytest.fixture
def quiz(tmp_path, files):
    rows = "".join(f"a.png,Q{number},A{number}\n" for number in range(1, 7))
    (tmp_path / "quiz.csv").write_text(f"image,question,answer\n{rows}")
    return [str(tmp_path / "quiz.csv"), *files("a.png")]


@pytest.fixture
def gate(backends):
    """The first model answers A1 to Q1, and so on, but waits here at Q4 and after."""
    gate = threading.Event()

    def script(request):
        number = prompt_of(request).rpartition("Q")[2][:1]
        assert number in "123" or gate.wait(60)
        yield f"A{number}"

    backends["first"] = ScriptedBackend(script)
    yield gate
    gate.set()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run(session, uploads=(), question="", options=FIRST):
    session.add(uploads)
    session.start(question, options)
    assert session.job.wait(60)
    return session.job


def halfway(session, quiz):
    session.add(quiz)
    session.start("", FIRST)
    until(lambda: session.job.revision and session.job.pace.done == 3)
    return session.job


def datasets(session):
    return session.shelf.entries(session.owner, "dataset")


def answers(job):
    return [row.get("error") or row["predict"] for row in job.rows()]


def scores(job):
    return [row.get("score") for row in job.scored_rows()]


def killed(server, folder):
    """What a kill at this moment would leave."""
    with server.page().shelf.lock, server.saving.history._database.lock:
        return shutil.copytree(server.data / "history", server.data.parent / folder / "history")


def test_a_run_goes_on_without_its_page_and_after_a_kill_with_no_row_doubled(serve, quiz, gate):
    server = serve()
    job = halfway(page := server.page(), quiz)
    page.close()
    assert job.running and job.pace.count == "3 of 6 rows" and "left" in job.pace.time_left
    with (killed(server, "after") / "results" / job.id / "rows.jsonl").open("a") as output:
        output.write('{"id": 4, "pro')
    gate.set()
    for each in (server, serve("after")):
        again = each.reopened(job.id)
        assert answers(again.job) == [f"A{number}" for number in range(1, 7)]
        assert (again.resume_label, again.job.problem) == ("", "")
    assert not serve().page().shelf.running()


def test_a_run_waits_for_its_owner_after_stop_or_a_second_kill_at_the_same_row(serve, quiz, gate):
    server = serve()
    job = halfway(server.page(), quiz)
    killed(server, "once")
    (resumed,) = (once := serve("once")).page().shelf.running()
    until(lambda: resumed.revision)
    killed(once, "twice")
    job.stop()
    assert job.wait(60)
    killed(server, "stopped")
    for folder in ("twice", "stopped"):
        page = serve(folder).reopened(job.id)
        assert (page.job.pace.count, page.resume_label) == ("3 of 6 rows", "Continue")
    gate.set()
    page.take_up()
    assert page.job.wait(60) and scores(page.job) == [100] * 6
    with pytest.raises(InputError, match="first is no longer offered"):
        serve("twice", model=("second",)).reopened(job.id).take_up()


def test_a_server_that_is_stopped_leaves_its_runs_to_the_next(serve, quiz, gate):
    server = serve()
    job = halfway(server.page(), quiz)
    server.runtime.close()
    assert job.wait(60)
    gate.set()
    assert scores(serve().reopened(job.id).job) == [100] * 6


def test_labels_score_every_run_of_their_dataset_and_outlive_them(serve, files, backends):
    backends["second"] = ScriptedBackend(lambda _: "Two")
    server = serve()
    first = run(page := server.page(), files("a.png", "b.png"), "Which?")
    written, (a, b) = first.path.read_bytes(), first.rows()
    assert datasets(page) == []
    page.dataset.set_label(a, ANSWER, "An answer.")
    page.dataset.set_label(b, ANSWER, "One")
    page.dataset.set_label(b, ANSWER, "Two")
    second = run(page, files("c.png"), "Which?", SECOND)
    assert [each.id for each in page.runs()] == [second.id, first.id]
    assert (scores(first), scores(second)) == ([100, 0], [0, 100, None])
    assert first.path.read_bytes() == written
    assert scores(run(page, question="What else?")) == [None] * 3
    assert "stay under Saved work" in page.job.notes[0]
    for entry in page.shelf.entries(page.owner, "batch"):
        server.delete(page, entry.id)

    (entry,) = datasets(serve().page())
    page = serve().reopened(entry.id)
    assert [row.labels for row in page.dataset.labelled().rows()] == [("An answer.",), ("Two",)]
    page.dataset.remove_label(a, ANSWER)
    assert scores(run(page, question=page.dataset.question, options=SECOND)) == [None, 100]


def test_a_label_never_moves_to_another_document_of_the_same_name(serve, files, backends, tmp_path):
    page = serve().page()
    first = run(page, files("a.png", "b.png"), "Which?")
    page.dataset.set_label(next(first.rows()), ANSWER, "An answer.")
    page.act(Click("remove", page.uploads["a.png"].id, ""))
    run(page, question="Which?")
    (tmp_path / "other").mkdir()
    text_picture("Another").save(tmp_path / "other" / "a.png")
    assert scores(run(page, [str(tmp_path / "other" / "a.png")], "Which?")) == [None, None]
    page.clear()
    assert scores(run(page, [str(tmp_path / n) for n in ("b.png", "a.png")], "Which?")) == [
        100,
        None,
    ]


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, source in files.items():
            archive.write(source, name)
    return str(path)


def test_labels_follow_their_documents_into_another_upload_zip_or_table(
    serve, files, backends, tmp_path
):
    def labels(*uploads, user="ada"):
        job = run(server.page(user=user), uploads, "Which?")
        return [row["label"] for row in job.scored_rows()]

    def table(*rows):
        (tmp_path / "t.csv").unlink(missing_ok=True)  # saved work links to an upload
        (tmp_path / "t.csv").write_text("\n".join(["file,answer", *rows]))
        return str(tmp_path / "t.csv")

    server, (a, b, c) = serve(), files("a.png", "bb.png", "ccc.png")
    first = run(page := server.page(), [table("a.png,", "bb.png,Typo"), a, b], "Which?")
    for row, label in zip(first.rows(), "AB", strict=True):
        page.dataset.set_label(row, ANSWER, label)
    assert labels(table("ccc.png,C", "bb.png,Typo"), b, c) == ["C", "B"]
    assert labels(table("a.png,", "bb.png,Newer"), a, b) == ["A", "Newer"]
    assert labels(a, b, c) == ["A", "B", ""]
    assert labels(zipped(tmp_path / "z.zip", {"may/a.png": a, "may/bb.png": c})) == ["A", ""]
    assert sorted(each.title for each in datasets(page))[-3:] == ["t.csv (2)", "t.csv (3)", "z.zip"]
    assert labels(a, b, user="bob") == ["", ""]

    server.delete(page, first.dataset.id)
    job = run(page, [b, c], "Which?")
    assert job.notes == ["It starts with 1 label that you gave these documents."]
    page.dataset.remove_label(next(job.rows()), ANSWER)
    assert scores(run(page, question="Which?")) == [None, None]


def test_a_fields_label_outlasts_another_question_and_another_list_of_fields(
    serve, files, backends
):
    def labels(uploads, question, fields):
        options = replace(FIRST, fields=parse_fields(fields))
        job = run(page, uploads, question, options)
        return next(job.scored_rows()).get("field_labels", {})

    backends["first"] = ScriptedBackend(lambda _: "{}")
    page = serve().page()
    assert labels(files("a.png"), "", "vendor,total") == {}
    for field in ("vendor", "total"):
        page.dataset.set_label(next(page.job.rows()), field, "7")
    assert labels([], "In euros.", "total:money,date")["total"] == "7"
    assert labels(files("b.png"), "In euros.", "vendor")["vendor"] == "7"


def test_a_label_is_for_one_row_though_a_table_or_a_zip_repeats_its_name(
    serve, files, backends, tmp_path
):
    server, (a, b) = serve(), files("a.png", "bb.png")
    (tmp_path / "t.csv").write_text("id,file,question\nbill,a.png,Who?\nbill,a.png,When?\n")
    job = run(page := server.page(), [str(tmp_path / "t.csv"), a])
    page.dataset.set_label(next(job.rows()), ANSWER, "An answer.")
    assert scores(job) == [100, None]

    zips = [zipped(tmp_path / f"{n}.zip", {"scan.png": file}) for n, file in enumerate((a, b))]
    job = run(page := server.page(), zips, "Which?")
    page.dataset.set_label(next(r for r in job.rows() if r["id"] == "scan.png"), ANSWER, "A")
    page.add([shutil.copy(b, tmp_path / "scan.png")])
    assert page.resume_label == ""
    for job in (run(page, question="Which?"), run(server.page(), zips[::-1], "Which?")):
        assert [row["id"] for row in job.scored_rows() if row["label"]] == ["0.zip/scan.png"]


def test_a_datasets_fields_gather_from_its_runs_and_stay_readable():
    def having(text):
        return Contents({"a.png": "d"}, "", parse_fields(text))

    joined = having("vendor,total,paid:yes|no").joined(having("total:money,date:date"))
    assert joined == having("vendor,total:money,paid:yes|no,date:date")
    assert Contents.read(joined.as_json()) == joined
    many = having(",".join(f"field {number}" for number in range(64)))
    assert joined.joined(many) == many


def test_a_file_added_to_a_finished_run_is_asked_alone(serve, files, backends):
    job = run(page := serve().page(), files("a.png", "cc.png"), "Which?")
    page.add(files("bbb.png"))
    assert page.resume_label == "Run the added files"
    page.take_up()
    assert job.wait(60) and sorted(row["id"] for row in job.rows()) == [
        "a.png",
        "bbb.png",
        "cc.png",
    ]
    assert (len(backends["first"].requests), page.resume_label) == (3, "")


def test_marked_answers_keep_their_files_and_pages_and_run_as_a_dataset(serve, backends, tmp_path):
    server = serve()
    page, asked = server.page(), []
    marks = Marks(page.shelf, Keyring(page.owner))
    for key, texts in {
        "one": ["Fee 1", "Fee 2"],
        "two": ["Fee 3", "Fee 4"],
        "odd": ["5"] * 2,
    }.items():
        pdf = server.runtime.files.attach(write_pdf(tmp_path / f"{key}.pdf", texts), "fees.pdf")
        marks.put(key, [replace(pdf, pages=(2,))], "And now?", "No", [("Before?", "Less.")])
        asked.append(pdf)
    marks.put("one", [replace(asked[0], pages=(2,))], "And now?", "An answer.")
    marks.remove("odd")
    assert marks.labels() == {"one": "An answer.", "two": "No"}
    assert not page.shelf.history.holds(asked[2].digest)
    assert Marks(page.shelf, Keyring("user:bob")).labels() == {}
    shutil.rmtree(server.data / "files")

    page = serve().reopened(datasets(page)[0].id)
    assert scores(first := run(page)) == [100, 0] and first.notes == []
    Marks(page.shelf, Keyring(page.owner)).put("new", [], "And?", "An answer.")
    assert (scores(run(page)), scores(first), len(page.runs())) == ([100, 0, 100], [100, 0], 2)
    prompts = "".join(map(prompt_of, backends["first"].requests))
    assert [word in prompts for word in ("Fee 1", "Fee 2", "Fee 3", "Fee 4", "Less.")] == [
        *(False, True, False, True, True)
    ]


def test_a_correction_about_a_long_locked_pdf_is_trained_on_its_page(serve, tmp_path):
    texts = [*["Our shops are open."] * 6, "The fee is 85 euros.", *["The fee is due."] * 3]
    server, path = serve(), write_pdf(tmp_path / "long.pdf", texts, password="sesame")
    page, out = server.page(), tmp_path / "out.zip"
    pdf = server.runtime.files.attach(path, "long.pdf", "sesame")
    page.passwords[pdf.digest] = "sesame"
    Marks(page.shelf, page.passwords).put("one", [pdf], "What is the fee?", "85 euros")
    page.open(datasets(page)[0].id)
    rows, planner = page.dataset.labelled(), server.runtime.chat.planner
    assert export_dataset(rows, "llamafactory", out, planner, page.passwords) == []
    assert zipfile.ZipFile(out).namelist()[:-2] == ["files/long-7.png"]
    assert not any(b"shops" in each for each in server.kept().values())


def test_each_owner_has_only_their_own(serve, files, backends):
    server = serve()
    job = run(ada := server.page(), files("a.png"), "Which?")
    ada.dataset.set_label(next(job.rows()), ANSWER, "Hers")
    save_field_set(ada.shelf, ada.owner, " Bills ", {"properties": {"old": {}}})
    save_field_set(ada.shelf, ada.owner, "Bills", {"properties": {"total": {}}})
    bob = server.page(user="bob")
    for entry_id in (job.id, job.dataset.id):
        for attempt in (bob.open, lambda entry_id: server.delete(bob, entry_id)):
            with pytest.raises(GoneError):
                attempt(entry_id)
    assert scores(run(bob, list(map(str, ada.uploads_in_use())), "Which?")) == [None]
    assert (datasets(bob), field_sets(bob.shelf, bob.owner), len(bob.runs())) == ([], {}, 1)
    assert field_sets(serve().page().shelf, ada.owner) == {"Bills": {"properties": {"total": {}}}}
    delete_field_set(ada.shelf, ada.owner, "Bills")
    assert field_sets(ada.shelf, ada.owner) == {}


def test_deleting_a_run_and_its_dataset_leaves_nothing_of_them(serve, quiz, gate, tmp_path):
    server, archive = serve(), zipped(tmp_path / "quiz.zip", {Path(p).name: p for p in quiz})
    job = halfway(page := server.page(), [archive])
    page.dataset.set_label(next(job.rows()), ANSWER, "A private label")
    assert page.tray.large_page(page.attachment("a.png"), 1)
    other = server.page()
    other.previews.download(job.id, "rows.csv")[0].write_text("A1")
    server.delete(page, job.id)
    assert job.wait(60) and page.job is None
    assert {path.parent.name for path in server.kept()} == {"history", "files"}
    server.delete(page, job.dataset.id)
    ((path, content),) = server.kept().items()
    assert path.name == "history.sqlite3" and b"private" not in content and b"quiz" not in content


def test_a_limit_or_a_full_disk_stops_a_run_and_loses_no_row(serve, quiz, gate, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = serve(limits=Limits(runs=1))
    job = halfway(page := server.page(), quiz)
    with pytest.raises(InputError, match="limit of 1 run under way"):
        run(server.page(), quiz)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        gate.set()
        assert job.wait(60)
    assert "No space left" in job.problem and str(server.data) not in job.problem
    page = serve(limits=Limits(saved_mb=0.001)).reopened(job.id)
    for attempt in (page.take_up, lambda: page.start("", FIRST)):
        with pytest.raises(VlmDemoError, match=r"limit of 0\.001 MB"):
            attempt()
    (page := serve().reopened(job.id)).take_up()
    assert page.job.wait(60) and scores(page.job) == [100] * 6 and len(page.runs()) == 1


def test_with_saving_off_all_works_and_nothing_outlives_the_visit(serve, quiz, gate):
    server = serve(save=False)
    job = halfway(page := server.page(), quiz)
    page.dataset.set_label(next(job.rows()), ANSWER, "A private label")
    page.close()
    end_visits(server.runtime)
    assert job.running  # it may be a reload
    page.left_at -= 120
    end_visits(server.runtime)
    assert job.wait(60) and scores(job) == [0, 100, 100]
    page.expires = 0
    end_visits(server.runtime)
    ((path, content),) = server.kept().items()
    assert path.parent.name == "visits" and b"private" not in content
    assert serve(save=False).kept() == {}


def test_a_locked_files_text_and_password_are_never_stored_readable(serve, backends, tmp_path):
    def script(request):
        return HEADER + "The secret fee" if "Which?" not in prompt_of(request) else "Yes"

    backends["first"] = ScriptedBackend(script, context_tokens=20_000)
    pdf, server = str(write_pdf(tmp_path / "a.pdf", ["The secret fee"], password="sesame")), serve()
    batch, reader = server.page(), server.page(TranscribeSession)
    for page, cards in (
        (batch, lambda: batch.uploads.values()),
        (reader, lambda: reader.tray.sent),
    ):
        page.add([pdf])
        page.act(Click("unlock", next(iter(cards())).id, "sesame"))
    assert answers(run(batch, question="Which?")) == ["Yes"]
    reader.start("model", "first", afresh=True)
    assert reader.job.wait(60) and download(reader, "0", False) == ("a.md", "The secret fee\n")
    assert not any(b"secret" in each or b"sesame" in each for each in server.kept().values())

    again = serve().reopened(batch.job.id)
    assert again.uploads["a.pdf"].locked and again.attachment("a.pdf") is None
    again.act(Click("unlock", again.uploads["a.pdf"].id, "sesame"))
    assert again.attachment("a.pdf").page_count == 1
    again = serve().reopened(reader.job.id, TranscribeSession)
    assert again.rows() == []
    again.act(Click("unlock", again.tray.sent[0].id, "sesame"))
    assert download(again, "0", False) == ("a.md", "The secret fee\n")


def test_doubts_about_a_locked_files_value_quote_nothing_else_of_it(serve, backends, tmp_path):
    backends["first"] = ScriptedBackend(lambda _: '{"total": "The secret 99.00"}')
    pdf = write_pdf(
        tmp_path / "a.pdf", ["Thank you for paying early\n" * 3 + "Total 12.00"], password="sesame"
    )
    (page := serve().page()).add([str(pdf)])
    page.act(Click("unlock", page.uploads["a.pdf"].id, "sesame"))
    (row,) = run(page, options=replace(FIRST, fields=parse_fields("total:money"))).rows()
    assert "something else" in " ".join(row["details"]["total"]["reasons"])
    assert "secret" not in page.job.path.read_text()


def test_a_killed_transcription_goes_on_and_keeps_a_removed_files_pages(
    serve, backends, gate, tmp_path
):
    script, texts = backends["first"].script, [f"Page Q{number}" for number in range(1, 6)]
    backends["first"] = ScriptedBackend(lambda r: [HEADER, *script(r)], context_tokens=20_000)
    page = (server := serve()).page(TranscribeSession)
    page.add([str(write_pdf(tmp_path / "long.pdf", texts))])
    page.start("model", "first", afresh=True)
    until(lambda: len(backends["first"].requests) == 4)
    killed(server, "after")
    page.act(Click("remove", page.tray.sent[0].id, ""))
    gate.set()
    assert page.job.wait(60)
    assert download(server.reopened(page.job.id, TranscribeSession), "0", False)[1].split() == [
        *("A1", "A2", "A3")
    ]
    again = serve("after").reopened(page.job.id, TranscribeSession)
    assert download(again, "0", False)[1].split() == ["A1", "A2", "A3", "A4", "A5"]
    assert len(backends["first"].requests) == 6


def test_a_run_that_no_page_shows_takes_no_memory(serve, files, backends):
    entry_id = run(page := serve().page(), files("a.png"), "Which?").id
    page.clear()
    gc.collect()
    assert entry_id not in page.shelf._jobs


@pytest.mark.slow
def test_a_real_models_run_comes_back_with_its_settings(serve, files):
    model = str(miniature("qwen2_vl"))
    options = BatchOptions(
        model, ChatOptions(Sampling(4, seed=7), "low", "Be brief."), instruction="Ü"
    )
    job = run(serve(model=(model,)).page(), files("a.png"), "Which?", options)
    again = serve(model=(model,)).reopened(job.id).job
    assert again.options == options and again.rows_left == 0
    assert list(again.rows()) == list(job.rows())

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pymupdf
import pytest

import vlm_demo
from tests.support.files import write_pdf
from vlm_demo.core.errors import InputError, VlmDemoError


@pytest.fixture
def endless_pdf(tmp_path):
    """Page 1 is ordinary. Page 2 draws forms within forms, a million million times."""
    with pymupdf.open(write_pdf(tmp_path / "plain.pdf", ["fine", "endless"])) as document:
        resources, drawing = "<<>>", b"q Q"
        for _ in range(12):
            form = document.get_new_xref()
            document.update_object(form, f"<</Subtype/Form/BBox[0 0 9 9]/Resources{resources}>>")
            document.update_stream(form, drawing)
            resources, drawing = f"<</XObject<</F {form} 0 R>>>>", b"/F Do " * 10
        document.xref_set_key(document[1].xref, "Resources", resources)
        document.update_stream(document[1].get_contents()[0], drawing)
        document.save(tmp_path / "endless.pdf")
    return tmp_path / "endless.pdf"


@pytest.fixture
def new_workers():
    """Lists the PDF workers that this test has started."""
    earlier = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - earlier)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_many_users_at_once_each_get_their_own_pages(reader, tmp_path):
    paths = [write_pdf(tmp_path / f"{user}.pdf", [f"{user} a", f"{user} b"]) for user in range(8)]

    def read(path):
        file = reader.open(path, path.name)
        return file.text(2), file.picture(1, 612 * 792).size, file.text(1)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(read, paths))
    assert results == [(f"{user} b", (612, 792), f"{user} a") for user in range(8)]


def test_workers_start_when_needed_and_end_on_close(make_reader, new_workers, tmp_path):
    reader = make_reader()
    assert new_workers() == []
    reader.open(write_pdf(tmp_path / "a.pdf", ["one"]), "a.pdf").text(1)
    assert len(new_workers()) == 1
    reader.close()
    assert new_workers() == []


@pytest.mark.slow
def test_a_page_that_hangs_is_given_up_and_the_next_one_works(make_reader, endless_pdf):
    file = make_reader(page_seconds=1.5).open(endless_pdf, "a.pdf")
    with pytest.raises(InputError, match=r"Page 2 of a\.pdf .* limit of 1\.5 seconds"):
        file.picture(2)
    assert file.text(1) == "fine"


def test_a_crash_names_the_page_and_the_next_one_works(make_reader, new_workers, endless_pdf):
    file = make_reader().open(endless_pdf, "a.pdf")
    (worker,) = new_workers()
    idle_s = worker.cpu_times().user
    with ThreadPoolExecutor(1) as threads:
        rendering = threads.submit(file.picture, 2)
        wait_until(lambda: worker.cpu_times().user > idle_s + 0.05)
        worker.kill()
        with pytest.raises(InputError, match=r"Page 2 of a\.pdf crashed"):
            rendering.result()
    assert file.text(1) == "fine"
    (worker,) = new_workers()  # one that dies while it is idle costs nobody a page
    worker.kill()
    wait_until(lambda: has_ended(worker))
    assert file.text(1) == "fine"


@pytest.mark.slow
def test_one_files_slow_pages_do_not_hold_up_another(make_reader, new_workers, endless_pdf):
    reader = make_reader(page_seconds=120)
    slow = reader.open(endless_pdf, "slow.pdf")
    with ThreadPoolExecutor(4) as threads:
        renderings = [threads.submit(slow.picture, 2) for _ in range(4)]
        try:
            wait_until(lambda: len(new_workers()) >= 2)
            assert reader.open(endless_pdf.with_name("plain.pdf"), "plain.pdf").text(1) == "fine"
            assert not any(rendering.done() for rendering in renderings)
        finally:
            wait_until(lambda: reader.close() or all(each.done() for each in renderings))


def test_a_broken_pymupdf_is_not_blamed_on_the_file(
    make_reader, endless_pdf, tmp_path, monkeypatch
):
    (tmp_path / "pymupdf.py").write_text("raise ImportError('libmupdf is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(VlmDemoError, match=r"could not start \(libmupdf is missing\)") as raised:
        make_reader().open(endless_pdf, "a.pdf")
    assert not isinstance(raised.value, InputError)


@pytest.mark.slow
@pytest.mark.parametrize("busy", [False, True])
def test_workers_never_run_the_main_script_and_end_with_it(endless_pdf, tmp_path, busy):
    (tmp_path / "app.py").write_text(
        "import pathlib, sys\n"
        f"sys.path.insert(0, {str(Path(vlm_demo.__file__).parent.parent)!r})\n"
        "with open('runs', 'a') as runs: runs.write('x')\n"
        "from vlm_demo.core.limits import Limits\n"
        "from vlm_demo.media.reader import MediaReader\n"
        "file = MediaReader(Limits(page_seconds=3)).open(pathlib.Path('endless.pdf'), 'a')\n"
        "print(file.text(1), flush=True)\n"
        f"file.picture(2) if {busy} else input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "app.py"], cwd=tmp_path, **pipes) as app:
        assert app.stdout.readline() == b"fine\n"
        (worker,) = psutil.Process(app.pid).children()
        idle_s = worker.cpu_times().user
        wait_until(lambda: not busy or worker.cpu_times().user > idle_s + 0.05)
        app.kill()
    wait_until(lambda: has_ended(worker))
    assert (tmp_path / "runs").read_text() == "x"

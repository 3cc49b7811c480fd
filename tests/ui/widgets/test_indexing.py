"""Indexing follows a visitor's files."""

from tests.support.files import write_pdf
from vlm_demo.core.settings import load_settings
from vlm_demo.documents.documents import Documents
from vlm_demo.runtime import Runtime
from vlm_demo.ui.saved_work import SavedWork


class Unending:
    finished, status = False, "Indexing"

    def cancel(self):
        self.finished = True


def test_send_takes_up_the_indexing_that_emptying_the_box_cancelled(tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(Documents, "index", lambda *_: jobs.append(Unending()) or jobs[-1])
    paths = [str(write_pdf(tmp_path / f"{count}.pdf", ["Words"] * count)) for count in (2, 3)]
    with Runtime(load_settings(data_dir=tmp_path, auto_pages=2, reranker="none")) as runtime:
        tray = SavedWork(runtime, "reason").tray
        for in_box in (paths, []):
            tray.sync(in_box)
            tray.follow_indexes()
        short, long = tray.take(paths)
    assert [job.finished for job in jobs] == [True, False]
    assert (short.indexing, long.indexing) == (None, jobs[1])

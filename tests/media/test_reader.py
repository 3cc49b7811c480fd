import io
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.support.files import text_picture, write_pdf, write_video
from vlm_demo.core.errors import InputError

pillow_heif.register_heif_opener()

PICTURES = ["jpg", "png", "webp", "gif", "bmp", "tiff", "heic", "avif"]
KINDS = dict.fromkeys(PICTURES, "image") | {
    "pdf": "pdf",
    "mp4": "video",
    "mov": "video",
    "webm": "video",
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The bytes of one small file in each format."""
    folder = tmp_path_factory.mktemp("samples")
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
    for suffix, kind in KINDS.items():
        path = folder / f"sample.{suffix}"
        if kind == "image":
            Image.fromarray(noise).save(path)
        elif kind == "pdf":
            write_pdf(path, ["one"])
        else:
            write_video(path, ["one", "two"], seconds_each=0.2)
    return {suffix: (folder / f"sample.{suffix}").read_bytes() for suffix in KINDS}


def saved(folder, contents, name="upload"):
    (folder / name).write_bytes(contents)
    return folder / name


def refusal(reader, path):
    with pytest.raises(InputError) as raised:
        reader.open(path, "my file")
    message = str(raised.value)
    assert "my file" in message and "\n" not in message and str(path) not in message
    return message


@pytest.mark.parametrize("suffix", KINDS)
@pytest.mark.parametrize("name", ["wrong.heic", "wrong.svg", "concat:été %d"])
def test_the_format_comes_from_the_bytes(reader, samples, tmp_path, suffix, name):
    file = reader.open(saved(tmp_path, samples[suffix], name), name)
    assert (file.name, file.kind, file.page_count, file.notes) == (name, KINDS[suffix], 1, ())
    assert file.picture(1, 10_000).mode == "RGB"
    assert file.text(1) == ("one" if suffix == "pdf" else "")
    for page in (0, 2):
        for method in (file.size, file.picture, file.text):
            with pytest.raises(InputError, match=f"no page {page}"):
                method(page)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names are always Unicode")
@pytest.mark.parametrize("suffix", ["png", "pdf", "mp4"])
def test_a_path_need_not_be_valid_unicode(reader, samples, tmp_path, suffix):
    path = saved(tmp_path, samples[suffix], os.fsdecode(b"caf\xe9"))
    assert reader.open(path, "a").kind == KINDS[suffix]


def test_what_is_not_a_readable_file_is_explained(reader, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    assert "does not exist" in refusal(reader, tmp_path / "nothing")
    assert "is a folder" in refusal(reader, tmp_path)
    assert "is a pipe" in refusal(reader, tmp_path / "pipe")
    assert "is empty" in refusal(reader, saved(tmp_path, b""))

    def denied(*_):  # file modes would not stop a test that runs as root
        raise PermissionError(13, "Permission denied")

    path = saved(tmp_path, b"x")
    monkeypatch.setattr(Path, "open", denied)
    assert "Permission denied" in refusal(reader, path)


@pytest.mark.parametrize(
    "contents",
    [
        b"BMW sales rose in the third quarter",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n",
        b"#EXTM3U\n#EXTINF:1,\nclip.mp4\n",
        b"ffconcat version 1.0\nfile clip.mp4\n",
        b"<svg/>",
        b"P5 1 1 255 x",
    ],
)
def test_other_formats_get_the_list_of_accepted_ones(reader, tmp_path, contents):
    assert "HEIC, AVIF, PDF, MP4" in refusal(reader, saved(tmp_path, contents, "a.mp4"))


def test_an_archive_that_holds_a_pdf_is_not_one(reader, samples, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("a.pdf", samples["pdf"])
    assert "not in a supported format" in refusal(reader, saved(tmp_path, archive.getvalue()))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", KINDS)
def test_a_file_cut_off_in_its_header_is_refused(reader, samples, tmp_path, suffix):
    assert "damaged or incomplete" in refusal(reader, saved(tmp_path, samples[suffix][:40]))


@pytest.mark.parametrize("suffix", [*PICTURES, "mp4"])
def test_half_a_file_is_refused_and_the_next_file_opens(reader, samples, tmp_path, suffix):
    whole = samples[suffix]
    assert "damaged or incomplete" in refusal(reader, saved(tmp_path, whole[: len(whole) // 2]))
    assert reader.open(saved(tmp_path, whole), "a").kind == KINDS[suffix]


@pytest.mark.parametrize("suffix", KINDS)
def test_scrambled_bytes_give_a_picture_or_a_sentence(reader, samples, tmp_path, suffix):
    chance = random.Random(0)
    for attempt in range(12):
        contents = bytearray(samples[suffix])
        for _ in range(4):
            contents[chance.randrange(len(contents))] = chance.randrange(256)
        try:
            file = reader.open(saved(tmp_path, contents, str(attempt)), "my file")
            assert file.picture(1, 10_000).mode == "RGB"
        except InputError as error:
            assert "my file" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("suffix", ["png", "pdf", "mp4"])
def test_a_file_deleted_after_opening_is_not_called_damaged(make_reader, samples, tmp_path, suffix):
    reader = make_reader()
    path = saved(tmp_path, samples[suffix])
    file = reader.open(path, "my file")
    reader.close()
    path.unlink()
    with pytest.raises(InputError, match="my file does not exist"):
        file.picture(1)


def test_the_file_size_limit_is_named(make_reader, samples, tmp_path):
    assert "limit of 0.001 MB" in refusal(
        make_reader(file_mb=0.001), saved(tmp_path, samples["bmp"])
    )


@pytest.mark.parametrize("suffix", [*PICTURES, "mp4", "webm"])
def test_the_pixel_limit_is_named(make_reader, samples, tmp_path, suffix):
    path = saved(tmp_path, samples[suffix])
    assert "limit of 0.006 megapixels" in refusal(make_reader(megapixels=0.006), path)


def test_a_file_is_opened_again_only_when_it_has_changed(reader, tmp_path):
    path = tmp_path / "a.png"
    text_picture("1").save(path)
    assert reader.open(path, "a") is reader.open(path, "a")
    assert reader.open(path, "b").name == "b"
    text_picture("1", (100, 50)).save(path)
    assert reader.open(path, "a").size(1) == (100, 50)


def test_heavy_libraries_stay_out_of_the_process(samples, tmp_path):
    script = (
        "import sys, pathlib\n"
        "from vlm_demo.core.limits import Limits\n"
        "from vlm_demo.media.reader import MediaReader\n"
        "for path in sys.argv[1:]: MediaReader(Limits()).open(pathlib.Path(path), 'a').picture(1)\n"
        "print({'torch', 'gradio', 'av', 'pymupdf', 'pillow_heif'} & set(sys.modules))"
    )
    paths = [saved(tmp_path, samples[suffix], suffix) for suffix in ("png", "pdf")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")

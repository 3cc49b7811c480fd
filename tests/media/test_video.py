import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image, ImageOps

from tests.support.files import text_picture, write_video
from vlm_demo.core.errors import InputError


def encode(path, frames, codec="libx264", *, options=None, muxing=None, first_pts=0, **settings):
    """Ten frames a second. `settings` go to the stream, or call the method of that name."""
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate=10, options=options)
        stream.width, stream.height = frames[0].width, frames[0].height
        for key, value in settings.items():
            if key.startswith("set_"):
                getattr(stream, key)(*value)
            else:
                setattr(stream.codec_context, key, value)
        for pts, frame in enumerate(frames, first_pts):
            frame.pts, frame.time_base = pts, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def numbered(count):
    """Frames that show their own number as a white bar, two pixels to the unit."""
    pixels = np.zeros((count, 32, 128, 3), np.uint8)
    for number in range(count):
        pixels[number, :, : 2 * number] = 255
    return [av.VideoFrame.from_ndarray(each, format="rgb24") for each in pixels]


def numbers(frames):
    return [round((np.asarray(frame.image)[16, :, 1] > 128).sum() / 2) for frame in frames]


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int)).mean()


@pytest.mark.parametrize(
    ("name", "codec", "muxing"),
    [
        ("a.mp4", "libx264", None),
        ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("hevc.mov", "libx265", None),
        ("a.avi", "mpeg4", None),
        ("a.webm", "libvpx-vp9", None),
        ("no-duration.webm", "libvpx", {"live": "1"}),
    ],
)
def test_frames_are_spread_over_the_whole_length(reader, tmp_path, name, codec, muxing):
    path = encode(tmp_path / name, numbered(60), codec, muxing=muxing, gop_size=8)
    file = reader.open(path, name)
    frames = file.frames(6)
    assert (file.duration_s, file.notes) == (pytest.approx(6), ())
    assert numbers(frames) == [5, 15, 25, 35, 45, 55]
    assert [frame.time_s for frame in frames] == pytest.approx([0.5, 1.5, 2.5, 3.5, 4.5, 5.5])
    assert numbers(file.frames(100)) == list(range(60))
    assert file.notes == ()


@pytest.mark.parametrize(("first_pts", "shown"), [(500, range(20)), (-5, range(5, 20))])
def test_time_starts_at_the_first_frame_shown(reader, tmp_path, first_pts, shown):
    file = reader.open(encode(tmp_path / "a.mp4", numbered(20), first_pts=first_pts), "a")
    frames = file.frames(100)
    assert (frames[0].time_s, file.notes) == (0, ())
    assert numbers(frames) == list(shown)


def test_frames_are_reached_by_seeking(reader, tmp_path, monkeypatch):
    from vlm_demo.media import video as video_file

    file = reader.open(encode(tmp_path / "a.mp4", numbered(60), gop_size=5), "a")
    decode, decoded = video_file._decode_onwards, []
    monkeypatch.setattr(
        video_file, "_decode_onwards", lambda *args: (decoded.append(f) or f for f in decode(*args))
    )
    assert numbers(file.frames(2)) == [15, 45]
    assert len(decoded) <= 10


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx")])
def test_a_single_frame_is_given_once(reader, tmp_path, name, codec):
    file = reader.open(encode(tmp_path / name, numbered(1), codec), name)
    assert [frame.time_s for frame in file.frames(8)] == [0]
    assert file.duration_s > 0


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_phones_video_comes_out_upright(reader, tmp_path, rotation):
    path = write_video(tmp_path / "a.mov", ["17", "42"], seconds_each=0.2, rotation=rotation)
    file = reader.open(path, "a")
    assert file.size(1) == (640, 480)
    assert difference(file.picture(1), text_picture("17")) < 1
    assert difference(file.frames(2)[1].image, text_picture("42")) < 1
    assert [frame.image.size for frame in file.frames(2, 320 * 240)] == [(320, 240)] * 2


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_mirroring_is_undone(reader, tmp_path, rotation):
    upright = Image.new("RGB", (96, 64), "white")
    upright.paste("black", (0, 0, 48, 32))
    stored = av.VideoFrame.from_image(ImageOps.mirror(upright).rotate(-rotation, expand=True))
    path = encode(tmp_path / "a.mp4", [stored], set_display_rotation=(rotation, True))
    assert difference(reader.open(path, "a").picture(1), upright) < 2


def test_pixels_are_made_square(reader, tmp_path):
    path = encode(tmp_path / "a.mp4", numbered(2), sample_aspect_ratio=Fraction(3, 2))
    file = reader.open(path, "a")
    assert file.size(1) == file.picture(1).size == (192, 32)


@pytest.mark.parametrize(
    ("curve", "paper_white", "dark_grey"),
    [(ColorTrc.SMPTE2084, 0.58, 0.25), (ColorTrc.ARIB_STD_B67, 0.75, 0.2)],
)
def test_hdr_keeps_its_contrast(reader, tmp_path, curve, paper_white, dark_grey):
    signal = np.full((64, 64, 3), paper_white)
    signal[:32] = dark_grey
    frame = av.VideoFrame.from_ndarray((signal * 65535).astype(np.uint16), format="rgb48le")
    hdr = {"pix_fmt": "yuv420p10le", "color_trc": curve, "color_primaries": ColorPrimaries.BT2020}
    # With fewer frames than it would hold back, x265 leaves the decoding time unset.
    options = {"x265-params": "bframes=0:log-level=none"}
    path = encode(tmp_path / "a.mov", [frame], "libx265", options=options, **hdr)
    picture = reader.open(path, "a").picture(1)
    assert min(picture.getpixel((32, 56))) > 220
    assert 35 < max(picture.getpixel((32, 8))) < 60


def test_high_definition_colours_use_their_own_matrix(reader, tmp_path):
    green = av.VideoFrame.from_image(Image.new("RGB", (64, 64), (30, 200, 60)))
    frame = green.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    path = encode(tmp_path / "a.mp4", [frame], colorspace=1)
    assert difference(reader.open(path, "a").picture(1), (30, 200, 60)) < 3


@pytest.mark.parametrize(
    ("name", "codec", "muxing"),
    [("a.mp4", "libx264", {"movflags": "faststart"}), ("a.webm", "libvpx", None)],
)
def test_a_cut_off_video_gives_what_it_has_and_says_so(reader, tmp_path, name, codec, muxing):
    path = encode(tmp_path / name, numbered(60), codec, muxing=muxing, gop_size=5)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    file = reader.open(path, name)
    frames = file.frames(4)
    assert 1 < file.duration_s < 5
    assert file.notes == (
        f"{name} ends early; only {file.duration_s:.1f} of its 6.0 seconds could be read.",
    )
    assert numbers(frames) == [round(frame.time_s * 10) for frame in frames]
    assert len(frames) == 4


@pytest.mark.parametrize("muxing", [None, {"live": "1"}])
def test_the_length_limit_holds_with_or_without_a_header(make_reader, tmp_path, muxing):
    path = encode(tmp_path / "a.webm", numbered(60), "libvpx", muxing=muxing)
    with pytest.raises(InputError, match=r"a\.webm is over the limit of 0\.05 minutes"):
        make_reader(video_minutes=0.05).open(path, "a.webm")


def test_sound_alone_is_refused(reader, tmp_path):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
    silence.sample_rate = 8000
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        container.mux(stream.encode(silence) + stream.encode())
    with pytest.raises(InputError, match=r"a\.mp4 has no video track"):
        reader.open(tmp_path / "a.mp4", "a.mp4")


def test_an_unknown_codec_is_named_as_the_cause(reader, tmp_path):
    path = encode(tmp_path / "a.webm", numbered(2), "libvpx")
    path.write_bytes(path.read_bytes().replace(b"V_VP8", b"V_XYZ"))
    with pytest.raises(InputError, match="unsupported video codec"):
        reader.open(path, "a.webm")


def test_a_damaged_stretch_is_passed_over_and_noted(reader, tmp_path):
    path = encode(tmp_path / "a.mp4", numbered(30), gop_size=1)
    contents = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        for packet in list(container.demux(video=0))[12:18]:
            contents[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(contents)
    file = reader.open(path, "a.mp4")
    assert numbers(file.frames(3)) == numbers(file.frames(3)) == [5, 18, 25]
    assert file.notes == ("a.mp4 is damaged in places; some of its frames could not be read.",)


def test_an_avi_with_reordered_frames_is_not_called_damaged(reader, tmp_path):
    file = reader.open(encode(tmp_path / "a.avi", numbered(60), gop_size=8), "a.avi")
    assert numbers(file.frames(6)) == pytest.approx([5, 15, 25, 35, 45, 55], abs=2)
    assert file.notes == ()


FORK_AFTER_DECODING = """
import os, signal, threading, av
from vlm_demo.media.video import to_picture

decoded = threading.Event()
def decode():
    to_picture(av.VideoFrame(640, 480, "yuv420p"), (320, 240), None)
    decoded.set()
    threading.Event().wait()

threading.Thread(target=decode, daemon=True).start()
decoded.wait()
if (child := os.fork()) == 0:
    os._exit(0)
signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
signal.alarm(10)
os._exit(os.waitpid(child, 0)[1])
"""


@pytest.mark.slow
def test_a_fork_does_not_hang_after_another_thread_has_scaled_a_frame():
    assert subprocess.run([sys.executable, "-c", FORK_AFTER_DECODING]).returncode == 0

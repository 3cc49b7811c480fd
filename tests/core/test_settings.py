import pytest

from vlm_demo.core.errors import InputError
from vlm_demo.core.settings import load_settings


def test_a_flag_beats_its_variable_and_a_missing_flag_does_not(monkeypatch):
    monkeypatch.setenv("VLM_DEMO_PORT", "8001")
    monkeypatch.setenv("VLM_DEMO_DETAIL", "low")
    monkeypatch.setenv("VLM_DEMO_MODEL", "qwen2-vl-2b, llava-1.5-7b")
    settings = load_settings(port=9000, detail=None)
    assert (settings.port, settings.detail) == (9000, "low")
    assert settings.model == ("qwen2-vl-2b", "llava-1.5-7b")


def test_limits_are_settable(monkeypatch):
    monkeypatch.setenv("VLM_DEMO_LIMIT_FILE_MB", "0.5")
    monkeypatch.setenv("VLM_DEMO_LIMIT_NEW_TOKENS", "100")
    settings = load_settings()
    assert settings.limits.file_bytes == 500_000
    assert settings.max_tokens == 100


@pytest.mark.parametrize("name", ["VLM_DEMO_PORT", "VLM_DEMO_LIMIT_FILES", "VLM_DEMO_DEVICE"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "many")
    with pytest.raises(InputError, match=f"'many' is not a valid {name}"):
        load_settings()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_tokens": 16_385}, "limit of 16,384"),
        ({"max_tokens": 0}, "from 1"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "Top-p"),
        ({"seed": 2**64}, "seed"),
    ],
)
def test_sampling_out_of_range_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(**given)

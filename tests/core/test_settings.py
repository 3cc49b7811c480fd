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


def test_a_space_turns_off_batch_the_api_and_saving_unless_they_are_set(monkeypatch):
    elsewhere = load_settings()
    assert ("batch" in elsewhere.tabs, elsewhere.api, elsewhere.save) == (True, True, True)
    monkeypatch.setenv("SPACE_ID", "someone/demo")
    space = load_settings()
    assert space.tabs == ("chat", "reason", "compare", "transcribe")
    assert (space.api, space.save) == (False, False)
    for name, value in {"TABS": "Batch, chat", "API": "1", "SAVE": "true"}.items():
        monkeypatch.setenv(f"VLM_DEMO_{name}", value)
    chosen = load_settings()
    assert (chosen.tabs, chosen.api, chosen.save) == (("batch", "chat"), True, True)


def test_an_unknown_tab_is_named_with_the_choices(monkeypatch):
    monkeypatch.setenv("VLM_DEMO_TABS", "chat,draw")
    with pytest.raises(InputError, match=r"'draw' is not a valid VLM_DEMO_TABS.*'transcribe'"):
        load_settings()


def test_passwords_keep_their_colons_commas_and_spaces_and_stay_hidden(monkeypatch):
    monkeypatch.setenv("VLM_DEMO_AUTH", "ann:a:b,c d\nbo:hunter2\n")
    settings = load_settings()
    assert settings.passwords == {"ann": "a:b,c d", "bo": "hunter2"}
    assert "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    "given",
    [
        {"auth": ["hunter2"]},
        {"auth": [":hunter2"]},
        {"auth": ["hunter2:"]},
        {"auth": ["ann:hunter2", "ann:other"]},
        {"api_key": "hunter2\N{SNOWMAN}"},
        {"api_key": ""},
    ],
)
def test_a_bad_secret_is_refused_and_not_repeated(given):
    with pytest.raises(InputError, match=r"not a valid (auth|api-key)") as refusal:
        load_settings(**given)
    assert "hunter2" not in f"{refusal.value} {refusal.value.__cause__}"


def test_the_root_path_is_tidied_and_must_be_a_path():
    assert load_settings(root_path="tools/vlm/").root_path == "/tools/vlm"
    assert load_settings(root_path="/").root_path == ""
    with pytest.raises(InputError, match="such as /demo"):
        load_settings(root_path="https://example.com/demo")


def test_an_adapter_alone_is_the_model():
    assert load_settings(adapter="me/lora").model == ("me/lora",)
    assert load_settings(adapter="me/lora", model="base").model == ("base",)


def test_zerogpu_offers_two_models_unless_told_otherwise(monkeypatch):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    assert load_settings().model == ("qwen2-vl-2b", "llava-1.5-7b")
    monkeypatch.setenv("VLM_DEMO_MODEL", "mine")
    assert load_settings().model == ("mine",)

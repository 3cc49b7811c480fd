import pytest

from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError


def test_every_built_in_model_is_described_and_the_main_families_lead():
    entries = Catalog.load().entries
    assert all(e.family and e.download_gb and e.licence and e.good_at for e in entries)
    assert [e.family for e in entries[:4]] == ["Qwen2-VL", "Qwen2-VL", "LLaVA-1.5", "LLaVA-NeXT"]


@pytest.mark.parametrize("name", ["SmolVLM-500M", "HuggingFaceTB/SmolVLM-500M-Instruct"])
def test_a_known_model_keeps_the_name_it_was_given(name):
    entry = Catalog.load().resolve(name)
    assert (entry.name, entry.source) == (name, "HuggingFaceTB/SmolVLM-500M-Instruct")
    assert entry.licence == "Apache-2.0"


def test_any_other_name_is_its_own_source():
    entry = Catalog.load().resolve("lab/qwen-finetune")
    assert (entry.source, entry.family) == ("lab/qwen-finetune", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_adds_models_with_folders_relative_to_it(tmp_path, encoding):
    (tmp_path / "run").mkdir()
    file = tmp_path / "models.toml"
    text = '[models.ours]\r\nsource = "run"\r\nprocessor = "lab/base"\r\ngood_at = "Café"\r\n'
    file.write_bytes(text.encode(encoding))
    entry = Catalog.load(file).resolve("ours")
    assert (entry.source, entry.processor) == (str((tmp_path / "run").resolve()), "lab/base")
    assert entry.good_at == "Café"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "models.NAME"),
        ("[models.a", "not valid TOML"),
        ("[models.a]\nrevision = 'x'", "source: field required"),
        ("[models.a]\nsource = 'x'\nrevison = 'y'", "revison"),
        ('[models.a]\nsource = "C:\\temp\\new"', "single quotes"),
        ("[models.v1.5]\nsource = 'x'", "quote a name"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    file = tmp_path / "models.toml"
    file.write_text(text)
    with pytest.raises(InputError, match=f"models.toml.*{cause}"):
        Catalog.load(file)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("server = 'http://h/v1'\nadapter = 'y'", "both server and adapter"),
        ("server = 'http://h/v1'\nquantize = 'int8'", "both server and quantize"),
        ("server_key_env = 'KEY'", "no server"),
        ("quantize = 'int2'", "quantize: .*int8"),
        ("adapter = ''", "adapter is empty"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(tmp_path, lines, cause):
    file = tmp_path / "models.toml"
    file.write_text(f"[models.a]\nsource = 'x'\n{lines}")
    with pytest.raises(InputError, match=f"model a.*{cause}"):
        Catalog.load(file)


def test_an_adapter_is_relative_to_the_file_and_a_served_name_is_not(tmp_path):
    (tmp_path / "run").mkdir()
    file = tmp_path / "models.toml"
    file.write_text(
        "[models.a]\nsource = 'x'\nadapter = 'run'\n[models.b]\nsource = 'run'\nserver = 'http://h'"
    )
    tuned, served = Catalog.load(file).added
    assert (tuned.adapter, served.source) == (str((tmp_path / "run").resolve()), "run")


@pytest.mark.parametrize(
    "own", [{"adapter": "lab/x"}, {"quantize": "int8"}, {"server": "http://h"}]
)
def test_a_bare_source_never_takes_on_an_entrys_settings(own):
    entry = ModelEntry(name="ours", source="lab/base", **own)
    bare = Catalog([entry]).resolve("lab/base")
    assert bare == ModelEntry(name="lab/base", source="lab/base")
    [key] = own
    assert key in repr(entry) and key not in repr(bare)

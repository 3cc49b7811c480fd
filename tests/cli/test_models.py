import json

import pytest

from tests.support.miniatures import miniature


def test_the_table_gives_family_size_licence_and_strength(command):
    row = next(line for line in command("models").out.splitlines() if "qwen2-vl-7b" in line)
    assert all(cell in row for cell in ("Qwen2-VL", "8.3B", "Apache-2.0", "Documents"))


def test_nothing_fits_a_container_with_no_memory_left(command, monkeypatch):
    monkeypatch.setenv("VLM_DEMO_DEVICE", "cpu")
    monkeypatch.setattr("vlm_demo.core.cgroups.free_memory", lambda: 0)
    assert not any(row["fits"] for row in json.loads(command("models", "--json").out))


def test_a_catalog_file_adds_a_model_that_can_be_listed_and_pulled(command, tmp_path):
    catalog, folder = tmp_path / "c.toml", miniature("llava")
    catalog.write_text(f"[models.ours]\nsource = '{folder}'")
    listed = json.loads(command("models", "--catalog", catalog, "--json").out)[-1]
    assert (listed["name"], listed["downloaded"]) == ("ours", True)
    assert command("models", "pull", "ours", "--catalog", catalog).out == f"{folder.resolve()}\n"


def test_fine_tunes_and_served_models_are_listed_as_such(command, tmp_path):
    catalog = tmp_path / "c.toml"
    catalog.write_text(
        f"[models.tuned]\nsource = '{miniature('llava')}'\nadapter = 'gone'\nquantize = 'int8'\n"
        f"[models.far]\nsource = '{miniature('llava')}'\nserver = 'http://me:pw@127.0.0.1:1/v1?k=1'"
    )
    *_, tuned, far = command("models", "--catalog", catalog).out.splitlines()
    assert "LoRA + int8" in tuned and "on disk" not in tuned and "on a server" in far
    listed = json.loads(command("models", "--catalog", catalog, "--json").out)[-1]
    assert (listed["server"], listed["downloaded"]) == ("http://127.0.0.1:1/v1", False)
    pulled = command("models", "pull", "far", "--catalog", catalog)
    assert not pulled.out and "nothing to download" in pulled.err


@pytest.mark.parametrize(
    ("variables", "fitting"),
    [
        ({}, ["qwen2-vl-2b", "qwen2-vl-7b"]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["qwen2-vl-2b"]),
        ({"VLM_DEMO_DEVICE": "cpu", "VLM_DEMO_MEMORY_GB": "1"}, []),
    ],
)
def test_what_fits_follows_the_free_memory(command, tmp_path, monkeypatch, variables, fitting):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho '0, Big, 24564, 24000, 8.9\n1, Small, 15360, 8000, 7.5'")
    driver.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {"PATH": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    listed = json.loads(command("models", "--json").out)
    assert [row["name"] for row in listed[:2] if row["fits"]] == fitting
    row = next(line for line in command("models").out.splitlines() if "qwen3.8-27b" in line)
    assert "55.6 GB" in row and "too big" in row

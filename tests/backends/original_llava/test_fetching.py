"""What is downloaded for an original-layout checkpoint, and what is refused before that."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.hosting import answer, question
from tests.support.original_llava import ANYRES, save_original
from vlm_demo.backends.checkpoints.downloads import is_downloaded, pull
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import ModelError, UnusableModelError

pytestmark = pytest.mark.usefixtures("quick_downloads")

REPO, TOWER = "lab/model", "openai/clip-vit-large-patch14-336"
ENTRY = ModelEntry(name="tiny", source=REPO)
INDEX = "model.safetensors.index.json"


def publish(hub, root, **variant):
    original = save_original(root / "files", **{"mm_vision_tower": TOWER, **variant})
    hub.add(REPO, original.folder)
    hub.add(TOWER, original.tower)
    return original


def weights_fetched(hub):
    paths = (path for method, path in hub.requests if method == "GET")
    return sorted("/".join(p.split("/")[1:3]) for p in paths if p.endswith(("bin", "safetensors")))


@pytest.mark.slow
def test_refusing_and_pulling_need_no_torch_and_the_model_then_runs_offline(
    hub, tmp_path, make_pool
):
    publish(hub, tmp_path, files="bin")
    unsupported = save_original(tmp_path / "other", mm_projector_type="qformer").folder
    script = f"""
import contextlib, sys
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.errors import UnusableModelError
from vlm_demo.core.settings import Settings
with contextlib.suppress(UnusableModelError):
    ModelPool(Catalog.load(), Settings()).backend({str(unsupported)!r})
from vlm_demo.backends.checkpoints.downloads import is_downloaded, pull
from vlm_demo.core.catalog import ModelEntry
entry = ModelEntry(name="tiny", source="{REPO}")
pull(entry, print)
print(is_downloaded(entry), "torch" in sys.modules, "transformers" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Downloading the vision tower of tiny: 0.0 of" in run.stdout
    assert run.stdout.endswith("True False False\n")
    hub.requests.clear()
    assert answer(make_pool().backend(REPO), question(colour="red"))
    assert hub.requests == []


@pytest.mark.slow
def test_a_folder_counts_as_downloaded_only_with_its_tower(hub, tmp_path, make_pool):
    name, pool = str(publish(hub, tmp_path).folder), make_pool()
    backend = pool.backend(name)
    assert weights_fetched(hub) == []
    assert not pool.status(name).downloaded
    assert answer(backend, question(colour="red"))
    assert pool.status(name).downloaded


@pytest.mark.slow
@pytest.mark.parametrize("files", ["safetensors", "bin"])
def test_a_stored_tower_is_not_downloaded_again(hub, tmp_path, files):
    publish(hub, tmp_path, stored=True, files=files)
    pull(ENTRY, lambda _: None)
    assert weights_fetched(hub) == [REPO]
    assert is_downloaded(ENTRY)


def test_a_trainers_path_to_a_public_tower_is_replaced_openly(hub, tmp_path, make_pool):
    path = "/trainer/models/clip-vit-large-patch14-336"
    publish(hub, tmp_path, mm_vision_tower=path)
    note = f"{REPO}'s vision tower {path} is not here; using {TOWER}."
    assert note in make_pool().backend(REPO).spec.notes


def test_a_tower_may_be_named_from_the_checkpoints_folder(tmp_path):
    folder = save_original(tmp_path, mm_vision_tower="../tower").folder
    assert is_downloaded(ModelEntry(name="tiny", source=str(folder)))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_original(tmp_path_factory.mktemp("original"), shards=2, mm_vision_tower=TOWER)


def refusal(hub, original, config=(), tower=(), **files):
    def changed(folder, changes):
        return json.dumps(json.loads((folder / "config.json").read_text()) | dict(changes)).encode()

    hub.add(REPO, original.folder, **{"config.json": changed(original.folder, config)}, **files)
    hub.add(TOWER, original.tower, **{"config.json": changed(original.tower, tower)})
    with pytest.raises(UnusableModelError, match=r"^tiny") as caught:
        pull(ENTRY, lambda _: None)
    assert weights_fetched(hub) == []
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"mm_vision_tower": "oryx_vit:/models/oryx_vit.pth"}, "tower oryx_vit:/models"),
        ({"mm_vision_tower": "imagebind_huge"}, "tower imagebind_huge"),
        ({"mm_vision_tower": "lab/absent"}, "tower lab/absent"),
        ({"mm_vision_tower": None}, "no mm_vision_tower"),
        ({"mm_projector_type": "mlp3x_gelu"}, "mm_projector_type mlp3x_gelu"),
        ({"mm_resampler_type": "perceiver"}, "mm_resampler_type perceiver"),
        ({"model_type": "llava_mixtral"}, "language model mixtral"),
        ({"architectures": ["LlavaGemmaForCausalLM"]}, "language model Gemma"),
        ({"image_aspect_ratio": "highres"}, "image_aspect_ratio highres"),
        ({"image_aspect_ratio": "anyres"}, "mm_patch_merge_type flat"),
        ({"mm_patch_merge_type": "spatial_unpad"}, "mm_patch_merge_type spatial_unpad"),
        (ANYRES, "image_grid_pinpoints None"),
        (ANYRES | {"image_grid_pinpoints": [[56, 100]]}, "image_grid_pinpoints [[56, 100]]"),
        (ANYRES | {"image_grid_pinpoints": "(1x1),...,(9999x9999)"}, "image_grid_pinpoints"),
        (ANYRES | {"image_grid_pinpoints": "(1x2)"}, "model.image_newline"),
        ({"mm_vision_select_feature": "slicefour_patch"}, "feature slicefour_patch"),
        ({"mm_vision_select_layer": -9}, "mm_vision_select_layer -9"),
        ({"mm_vision_select_layer": [-2, -3]}, "mm_vision_select_layer [-2, -3]"),
        ({"mm_hidden_size": 3072}, "mm_hidden_size 3072"),
        ({"s2": True}, "option s2"),
        ({"num_hidden_layers": 3}, "lacks 9 of its tensors, such as model.layers.2."),
        ({"num_hidden_layers": 1}, "no place for 9 of its tensors, such as model.layers.1."),
    ],
)
def test_what_cannot_be_mapped_is_named_before_any_weights_are_fetched(hub, sharded, config, named):
    assert named in refusal(hub, sharded, config)


def test_a_tower_is_judged_by_its_config_and_not_its_name(hub, sharded):
    assert f"tower {TOWER} (dinov2)" in refusal(hub, sharded, tower={"model_type": "dinov2"})


def test_siglip_is_refused_with_a_layer_on_which_implementations_differ(hub, sharded):
    message = refusal(hub, sharded, {"mm_vision_select_layer": -1}, {"model_type": "siglip"})
    assert "mm_vision_select_layer -1" in message


def test_an_extra_module_is_refused_from_the_index(hub, sharded):
    index = json.loads((sharded.folder / INDEX).read_text())
    index["weight_map"]["model.faster_token"] = index["weight_map"]["lm_head.weight"]
    assert "model.faster_token" in refusal(hub, sharded, **{INDEX: json.dumps(index).encode()})


def test_a_checkpoint_without_a_tokenizer_is_refused(hub, sharded):
    assert "its own tokenizer" in refusal(hub, sharded, **{"tokenizer.model": None})


def test_picture_brackets_that_were_never_trained_are_refused(tmp_path, make_pool):
    folder = save_original(tmp_path, mm_use_im_start_end=True).folder
    with pytest.raises(UnusableModelError, match="no embeddings for <im_start>"):
        make_pool().backend(str(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, key: tensors.pop(key), "1 tensor is missing"),
        (lambda tensors, key: tensors.update({key: torch.ones(3)}), "1 tensor is not of the shape"),
        (lambda tensors, key: tensors.update({key + "_gate": torch.ones(3)}), "no place for 1"),
    ],
)
def test_a_faulty_tower_never_runs(tmp_path, make_pool, change, message):
    original = save_original(tmp_path, whole_tower=False)
    path = original.tower / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, "vision_model.embeddings.class_embedding")
    save_file(tensors, path)
    with pytest.raises(UnusableModelError, match=f"{message}.*class_embedding"):
        answer(make_pool().backend(str(original.folder)))


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_code_in_a_bin_file_is_never_run(tmp_path, make_pool):
    folder = save_original(tmp_path, files="bin").folder
    tensors = torch.load(folder / "pytorch_model.bin")
    tensors["lm_head.weight"] = _Trap(tmp_path / "ran")
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(ModelError):
        answer(make_pool().backend(str(folder)))
    assert not (tmp_path / "ran").exists()

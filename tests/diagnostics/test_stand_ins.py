"""The full-size stand-ins, as far as they can be tried with no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from vlm_demo.backends.checkpoints import seeded
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.families import family_class
from vlm_demo.core.catalog import Catalog
from vlm_demo.diagnostics.check.run import stand_ins
from vlm_demo.diagnostics.check.trials import Cases
from vlm_demo.diagnostics.plain import plain_inputs
from vlm_demo.diagnostics.stand_ins import FULL_SIZE, MINIATURES, blueprint, write_stand_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_full_size_stand_in_has_the_published_size_and_takes_no_disk(name, tmp_path):
    write_stand_in(FULL_SIZE[name], tmp_path)
    billions = Snapshot.on_disk(tmp_path).parameters() / 1e9
    assert round(billions, 2) == Catalog.load().resolve(name).billion_parameters
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1e6


@pytest.mark.parametrize(
    ("name", "photo_tokens"),
    [
        ("qwen2-vl-7b", 391),
        ("qwen2.5-vl-7b", 391),
        ("llava-1.5-7b", 576),
        ("llava-onevision-7b", 2929),
    ],
)
def test_the_gpu_workload_costs_what_it_would_with_real_weights(name, photo_tokens):
    processor, config, _ = blueprint(FULL_SIZE[name])
    family = family_class(config.to_dict(), name)(processor, config, 32_768)
    workload = Cases(family, on_gpu=True)
    assert family.prompt(workload.batch[0]).token_ids.count(config.image_token_id) == photo_tokens
    host = SimpleNamespace(device="cpu", dtype=torch.float32)
    for request in workload.compared:
        token_ids = family.prompt(request).token_ids
        assert token_ids == plain_inputs(host, family, request)["input_ids"][0].tolist()
        assert len(token_ids) + 1000 < family.context_tokens


@pytest.mark.parametrize(
    ("free_gb", "dtype", "kind", "billions"),
    [
        (80, "float32", "random weights", 8.3),
        (40, "bfloat16", "random weights", 8.3),
        (40, "float32", "random weights, cut to 4 layers", 2.7),
        (24, "bfloat16", "random weights, cut to 4 layers", 2.7),
        (8, "float16", "miniature", 0),
    ],
)
def test_a_smaller_card_gets_smaller_stand_ins(tmp_path, free_gb, dtype, kind, billions):
    subject = stand_ins(free_gb * 10**9, dtype, tmp_path)[0]
    write_stand_in(subject.stand_in, tmp_path)
    assert subject.title == f"qwen2-vl-7b ({kind})"
    assert round(Snapshot.on_disk(tmp_path).parameters() / 1e9, 1) == billions


def test_a_seed_gives_the_same_weights_each_time_and_in_each_dtype(tmp_path):
    write_stand_in(MINIATURES["llava_onevision"], tmp_path)
    wide, narrow = (
        seeded.from_pretrained(tmp_path, dtype=dtype, output_loading_info=True)[0].state_dict()
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert all(torch.equal(wide[name], narrow[name].float()) for name in wide)


def test_at_full_depth_a_wrong_position_stands_clear_of_rounding(tmp_path):
    size = FULL_SIZE["qwen2-vl-7b"]
    narrow = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 4000}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    tower = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 256}
    write_stand_in(replace(size, text=size.text | narrow, vision=size.vision | tower), tmp_path)
    token_ids, positions = torch.arange(200)[None], torch.arange(200)[None]
    late = positions + (positions == 199)

    @torch.no_grad()
    def scores(dtype, positions):
        model, _ = seeded.from_pretrained(tmp_path, dtype=dtype, output_loading_info=True)
        return model(token_ids, position_ids=positions).logits[0, -1].float()

    exact = scores(torch.float32, positions)
    rounding, fault = ((scores(torch.bfloat16, p) - exact).std() for p in (positions, late))
    assert fault > 5 * rounding

from contextlib import closing

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from scripts.write_random_qwen import SIZE
from tests.support.miniatures import miniature
from vlm_demo.backends.checkpoints.hub import Snapshot
from vlm_demo.backends.progress import Progress
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings
from vlm_demo.diagnostics.bench.limits import count_work
from vlm_demo.diagnostics.bench.workload import draw_page
from vlm_demo.diagnostics.plain import PlainModel
from vlm_demo.diagnostics.stand_ins import write_stand_in


def counted_by_torch(model, inputs):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs, logits_to_keep=1)
    counts = counter.get_flop_counts()["Global"]
    products = sum(count for name, count in counts.items() if "conv" not in str(name))
    return products, inputs["input_ids"].shape[1], model.config.text_config


@pytest.mark.parametrize("architecture", ["idefics3", "qwen2_vl", "llava"])
def test_the_work_is_what_torch_counts_and_the_config_implies(architecture):
    progress = Progress(str(miniature(architecture)), lambda _: None)
    asked = draw_page("a"), "What?", "low"
    with closing(PlainModel(Settings(device="cpu"), "float32", progress)) as model:
        counts = model.apply(count_work, *asked)
        operations, tokens, text = model.apply(counted_by_torch, *asked)
    width, depth = text.hidden_size, text.num_hidden_layers
    keys = width // text.num_attention_heads * text.num_key_value_heads
    masked = depth * 2 * tokens**2 * width
    assert counts.operations == pytest.approx(operations - masked, rel=0.01)
    layer = width * (2 * width + 2 * keys + 3 * text.intermediate_size)
    assert counts.weight_bytes == depth * layer + width * text.vocab_size
    assert counts.token_bytes == depth * 2 * keys * 2


def test_the_random_qwen_has_the_published_size_and_an_output_layer_of_its_own(tmp_path):
    write_stand_in(SIZE, tmp_path)
    parameters = Snapshot.on_disk(tmp_path).parameters() - 151_936 * 1536
    assert round(parameters / 1e9, 2) == Catalog.load().resolve("qwen2-vl-2b").billion_parameters

import numpy as np
from safetensors.numpy import save

from tests.support.hub import mock_hub
from vlm_demo.tasks.encoder_files import pull_encoder


def test_an_encoder_comes_without_its_repositorys_scripts(tmp_path):
    needed = {
        "config.json": b'{"model_type": "xlm-roberta"}',
        "tokenizer.json": b"{}",
        "sentencepiece.bpe.model": b"pieces",
        "model.safetensors": save({"weight": np.ones(4, np.float32)}),
    }
    with mock_hub(tmp_path) as hub:
        hub.repos["some/reranker"] = needed | {"train_script.py": b"print()"}
        folder = pull_encoder("some/reranker")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == needed
    assert set(hub.fetched()) == set(needed)

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from vlm_demo.core.errors import UnusableModelError
from vlm_demo.documents.search.matcher import Embedder, Reranker

WORDS = ["<s>", "<pad>", "</s>", "?", *"abcdefgh"]


def miniature(folder, kind, auto, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=12, num_hidden_layers=2, num_labels=1, initializer_range=0.1, **sizes
    )
    model = auto.from_config(config).eval().to(dtype)
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(320)

    def run(*texts):
        tokens = tokenizer.encode(*texts)
        ids, types = torch.tensor([tokens.ids]), torch.tensor([tokens.type_ids])
        with torch.no_grad():
            return model.float()(ids, token_type_ids=types)[0][0]

    return run


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_rerankers_scores_are_those_of_transformers(tmp_path, kind):
    run = miniature(tmp_path, kind, transformers.AutoModelForSequenceClassification)
    texts = ["c d e", "h", "f g " * 400]
    expected = [run("a b", text).item() for text in texts]
    assert Reranker(tmp_path).logits("a b", texts) == pytest.approx(expected, abs=0.03)


def test_vectors_are_those_of_transformers_and_an_embedder_is_no_reranker(tmp_path):
    run = miniature(tmp_path, "xlm-roberta", transformers.AutoModel, torch.bfloat16)
    expected = torch.nn.functional.normalize(run("c d e a")[0], dim=0).numpy()
    assert Embedder(tmp_path).vectors(["c d e a"])[0] == pytest.approx(expected, abs=0.01)
    with pytest.raises(UnusableModelError, match="not a cross-encoder"):
        Reranker(tmp_path)

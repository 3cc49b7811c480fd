import pytest

from vlm_demo.core.settings import Settings
from vlm_demo.documents.search.reranker import CrossEncoder
from vlm_demo.tasks.reranker_files import pull_reranker


@pytest.mark.real
def test_scores_are_those_of_transformers():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder = pull_reranker(Settings.model_fields["reranker"].default)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ours, question = CrossEncoder(folder), "What is the capital of France?"
    for passage in ("Paris is the capital.", "Café 東京 4,821", "France has rivers. " * 200):
        inputs = tokenizer(question, passage, truncation=True, max_length=256, return_tensors="pt")
        expected = model(**inputs).logits.item()
        assert ours.score(question, passage) == pytest.approx(expected, abs=0.02)

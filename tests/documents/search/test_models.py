import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.search import ranked
from vlm_demo.core.errors import UnusableModelError
from vlm_demo.core.settings import Settings
from vlm_demo.documents.page_text import PageText
from vlm_demo.documents.search.matcher import Embedder, Reranker
from vlm_demo.documents.search.ranking import PageIndex
from vlm_demo.tasks.encoder_files import make_matcher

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


# In each language: four pages, then questions that the second and the fourth answer.
HANDBOOKS = [
    """The canteen opens at noon.|Staff get 28 days of paid leave.|Visitors park behind the hall.
    |The warranty lasts two years.|How much holiday do I have?|How long is the guarantee?""",
    """Die Kantine öffnet mittags.|Beschäftigte erhalten 28 Tage Urlaub.|Gäste parken im Hof.
    |Die Gewährleistung gilt zwei Jahre.|Wie viele Urlaubstage habe ich?|Wie lang ist die Garantie?
    """,
    """El comedor abre a mediodía.|El personal tiene 28 días de vacaciones.|Se aparca en el patio.
    |La garantía dura dos años.|¿Cuántos días de vacaciones hay?|¿Cuánto dura la garantía?""",
    """Столовая открывается в полдень.|Сотрудникам положено 28 дней отпуска.|Парковка во дворе.
    |Гарантия действует два года.|Сколько дней отпуска положено?|Каков гарантийный срок?""",
    """食堂中午开门。|员工每年有28天带薪假期。|访客在后院停车。
    |保修期为两年。|员工有多少天假期？|质保多长时间？""",
]


@pytest.fixture(scope="module")
def matcher():
    defaults = {kind: Settings.model_fields[kind].default for kind in ("embedder", "reranker")}
    matcher = make_matcher(Settings(**defaults))
    list(matcher.load())
    assert matcher.notes() == []
    return matcher


@pytest.mark.real
@pytest.mark.parametrize("handbook", HANDBOOKS, ids=["en", "de", "es", "ru", "zh"])
def test_a_question_in_any_language_finds_its_page(matcher, handbook):
    texts = handbook.split("|")[:4]
    index = PageIndex({n: PageText(text.strip()) for n, text in enumerate(texts, 1)}, 4)
    for other in HANDBOOKS:
        questions = other.split("|")[4:]
        assert [ranked(index, each, matcher).pages[0] for each in questions] == [2, 4]
        assert not any(ranked(index, each, matcher).is_remote for each in questions)


@pytest.mark.real
def test_a_question_on_another_subject_is_remote(matcher):
    index = PageIndex({1: PageText(HANDBOOKS[0].split("|")[1])}, 1)
    assert ranked(index, "Who won the 1998 football World Cup?", matcher).is_remote
    texts = "Parking\nThe garage on Quay Street opens at 6:30.", "Fleet\nHeron 24 m\nPetrel 31 m"
    index = PageIndex({n: PageText(text) for n, text in enumerate(texts, 1)}, 2)
    assert ranked(index, "What is the recipe for chocolate cake?", matcher).is_remote
    assert not ranked(index, "How long is the biggest ship?", matcher).is_remote


@pytest.mark.real
@pytest.mark.parametrize(
    ("question", "intent"),
    [
        ("Summarise this invoice like I'm five", "summary"),
        ("이 문서를 요약해 주세요", "summary"),
        ("Resúmeme el artículo en cinco puntos", "summary"),
        ("Summarise the risks in this annual report for a child", "topic"),
        ("Перечисли все города, которые упоминаются", "list"),
        ("What is the total in the summary of accounts?", "lookup"),
        ("Can you summarise it?", "summary"),
        ("List all employees who left in 2021.", "list"),
        ("Give me the total.", "lookup"),
        ("Как называется этот документ?", "lookup"),
        ("照片里是什么动物？", "looks"),
        ("¿Eso es en dólares?", "follow-up"),
    ],
)
def test_what_a_question_wants_is_told_by_its_meaning_too(matcher, question, intent):
    assert matcher.intent(question) == intent

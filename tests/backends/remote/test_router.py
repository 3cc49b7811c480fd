"""Local models and servers' models under one pool."""

import pytest

from tests.support.fake_server import Whole
from tests.support.hosting import answer
from vlm_demo.core.catalog import ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.settings import Settings
from vlm_demo.runtime import Runtime


def listing(*names):
    return Whole(200, {"data": [{"id": name} for name in names]})


def test_with_no_model_named_the_servers_list_is_offered(server):
    with Runtime(Settings(server=server.url)) as runtime:
        assert server.paths == []
        assert runtime.served_models == runtime.offered_models == ["big", "small"]
        assert runtime.default_pair() == ("big", "small")
        assert runtime.pool.fit_together("big", "small")
    assert server.paths == ["/v1/models"]


def test_a_server_with_no_list_needs_a_models_name(server, connect):
    server.listing = Whole(404)
    with pytest.raises(UnusableModelError, match="give --model"):
        connect().default_model()
    assert answer(connect().backend("anything"))


def test_an_unlisted_name_is_tried_with_a_note(connect):
    pool = connect()
    assert answer(pool.backend("bgi"))
    assert pool.status("bgi").notes == ("The server may not know bgi: it lists big, small.",)


@pytest.mark.parametrize("served", ["qwen2-vl-7b", "Qwen/Qwen2-VL-7B-Instruct"])
def test_a_catalog_name_finds_the_model_under_either_name(server, connect, served):
    server.listing = listing("other", served)
    answer(connect().backend("qwen2-vl-7b"))
    assert server.bodies[0]["model"] == served


@pytest.mark.parametrize(
    ("row", "family"),
    [
        ({"id": "Qwen/Qwen2.5-VL-72B-Instruct-AWQ"}, "Qwen2.5-VL"),
        ({"id": "prod", "root": "/weights/qwen3_vl_30b"}, "Qwen3-VL"),
        ({"id": "SmolVLM2-2.2B"}, "SmolVLM2"),
        ({"id": "big"}, ""),
    ],
)
def test_the_family_is_read_from_the_name(server, connect, row, family):
    server.listing = Whole(200, {"data": [row]})
    assert connect().backend(row["id"]).spec.family == (family or "A server's model")


def test_a_status_needs_no_network_and_has_no_memory_figures(server, connect):
    pool = connect(ModelEntry(name="theirs", source="big", server=server.url, download_gb=9))
    status = pool.status("theirs")
    assert (status.engine, status.device, status.loaded) == ("server", server.host, False)
    assert status.memory_gb is status.fits is status.entry.download_gb is None
    assert server.paths == []
    assert list(pool.load("theirs"))[-1].finish_reason == "stop"
    assert pool.status("theirs").loaded and not server.bodies
    assert not pool.is_remote("smolvlm-256m") and not pool.all_remote


@pytest.mark.parametrize(
    "option",
    [
        {"adapter": "lora"},
        {"quantize": "int8"},
        {"dtype": "float32"},
        {"engine": "fast"},
        {"device": "cuda"},
        {"trust_remote_code": True},
    ],
)
def test_options_for_local_models_are_refused(server, connect, option):
    flag = "--" + next(iter(option)).replace("_", "-")
    with pytest.raises(InputError, match=flag):
        connect(**option)
    with pytest.raises(InputError, match=flag):
        connect(ModelEntry(name="m", source="big", server=server.url), model=("m",), **option)


def test_a_fine_tunes_base_is_offered_on_the_page_but_not_listed_by_the_api(tmp_path):
    with Runtime(Settings(model=("smolvlm-256m",), adapter=str(tmp_path))) as runtime:
        assert runtime.served_models == ["smolvlm-256m"]
        pair = ("smolvlm-256m", "smolvlm-256m (base)")
        assert runtime.default_pair() == tuple(runtime.offered_models) == pair

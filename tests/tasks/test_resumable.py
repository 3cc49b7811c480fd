import pytest

from vlm_demo.tasks.resumable import Journal, resume

ITEMS = {"a": 1, "b": 2, "c": 3}


def squares(remaining):
    return [(key, {"square": n * n}) for key, n in reversed(remaining.items())]


def test_records_come_in_order_and_finished_work_outlives_a_crash(tmp_path):
    def crashing(remaining):
        yield squares(remaining)[0]
        raise KeyboardInterrupt

    path = tmp_path / "journal"
    with pytest.raises(KeyboardInterrupt):
        list(resume(Journal(path), ITEMS, crashing))
    path.write_bytes(path.read_bytes() + b'\n{"key": "a", "record": {"squ\xc3')
    records = list(resume(Journal(path), ITEMS, squares))
    assert records == [({"square": 1}, False), ({"square": 4}, False), ({"square": 9}, True)]
    assert [earlier for _, earlier in resume(Journal(path), ITEMS, None)] == [True] * 3


def test_an_unfinished_record_is_passed_on_but_tried_again(tmp_path):
    path = tmp_path / "journal"
    assert len(list(resume(Journal(path), ITEMS, squares, lambda r: r["square"] != 4))) == 3
    assert [earlier for _, earlier in resume(Journal(path), ITEMS, squares)] == [True, False, True]

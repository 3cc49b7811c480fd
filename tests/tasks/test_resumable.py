from vlm_demo.tasks.resumable import Journal


def test_a_line_that_a_crash_cut_off_costs_no_other_record(tmp_path):
    path = tmp_path / "journal"
    Journal(path).add("a", {"square": 1})
    path.write_bytes(path.read_bytes() + b'\n{"key": "b", "record": {"squ\xc3')
    Journal(path).add("c", {"square": 9})
    assert Journal(path).records == {"a": {"square": 1}, "c": {"square": 9}}

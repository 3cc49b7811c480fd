from vlm_demo.backends.local.machine.hardware import GB
from vlm_demo.backends.local.machine.placement import (
    Footprint,
    Placement,
    best_placements,
    make_room,
    placements,
    within_budget,
)

SEVEN_B = Footprint.estimate(8.29e9, "bfloat16")


def gpus(*sizes):
    return {f"cuda:{index}": size * GB for index, size in enumerate(sizes)}


def on(device, gigabytes):
    return Placement({device: gigabytes * GB}, 0)


def test_float32_needs_twice_the_memory():
    assert SEVEN_B.weights == 16_580_000_000
    assert Footprint.estimate(8.29e9, "float32").total == 2 * SEVEN_B.total


def test_a_model_that_fits_one_gpu_is_not_spread():
    assert [option.device for option in placements(SEVEN_B, gpus(24, 8, 40))] == [
        "cuda:2",
        "cuda:0",
    ]


def test_a_model_too_big_for_one_gpu_spreads_over_the_fewest():
    capacity = gpus(16, 8, 16)
    [spread] = placements(SEVEN_B, capacity)
    assert spread.device == "cuda:0, cuda:2"
    assert sum(spread.weights.values()) > SEVEN_B.weights
    assert all(size <= capacity[device] for device, size in spread.claims.items())


def test_a_model_too_big_for_all_gpus_has_no_place():
    assert best_placements(SEVEN_B, gpus(8, 8)) == []


def test_a_model_with_room_for_one_page_can_still_load():
    assert placements(SEVEN_B, gpus(18)) == []
    assert [option.device for option in best_placements(SEVEN_B, gpus(18))] == ["cuda:0"]


def test_the_budget_covers_all_devices_together():
    assert within_budget(gpus(16, 24), 30) == gpus(6, 24)
    assert within_budget(gpus(16), 30) == within_budget(gpus(16), None) == gpus(16)


def test_the_most_expendable_models_leave_and_no_more_than_needed():
    def leaving(need, *residents):
        held = [on("cuda:0", size) for size in residents]
        return make_room([on("cuda:0", need)], gpus(10), held)[1]

    assert leaving(4, 3, 3) == []
    assert leaving(5, 3, 3) == [0]
    assert leaving(8, 3, 3) == [0, 1]
    assert leaving(6, 1, 8) == [1]


def test_an_empty_gpu_is_preferred_and_other_gpus_are_left_alone():
    options = [on("cuda:0", 8), on("cuda:1", 8)]
    assert make_room(options, gpus(10, 10), [on("cuda:0", 8)]) == (options[1], [])
    both = [on("cuda:1", 8), on("cuda:0", 8)]
    assert make_room(options, gpus(10, 10), both) == (options[1], [0])

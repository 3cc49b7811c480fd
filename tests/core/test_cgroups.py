import os

import pytest

from vlm_demo.core import cgroups


@pytest.mark.parametrize(("quota", "cores"), [(None, 8), (2, 2), (32, 8)])
def test_usable_cores_are_the_fewer_of_those_pinned_and_the_quota(monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    assert cgroups.usable_cores() == cores

"""A container's control groups (v1 and v2), and how many cores they leave this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """Libraries count the host's cores, and threads beyond a quota stall one another."""
    pinned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, [pinned, cpu_quota()]), default=1)


def cpu_quota(root: Path = Path("/")) -> int | None:
    """Whole cores allowed by the tightest quota, or None without one."""
    cores = []
    for group in groups(root, "cpu"):
        old_style = numbers(group / "cpu.cfs_quota_us") + numbers(group / "cpu.cfs_period_us")
        match numbers(group / "cpu.max") or old_style:
            case [quota, period] if period:
                cores.append(max(1, math.floor(quota / period)))
    return min(cores, default=None)


def groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, since a limit on any of them applies."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def numbers(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which mean no limit."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

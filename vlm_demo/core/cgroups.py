"""A container's control groups (v1 and v2), and the cores and memory that they leave us."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMORY_FILES = (  # limit, use, and the prefix of the totals in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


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


def free_memory(root: Path = Path("/")) -> int | None:
    """Bytes left under the tightest limit, or None without one."""
    free = []
    for group in groups(root, "memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            for limit in numbers(group / limit_file):
                used = sum(numbers(group / use_file)) - _page_cache(group, prefix)
                free.append(max(0, limit - max(0, used)))
    return min(free, default=None)


def _page_cache(group: Path, prefix: str) -> int:
    """Cached files count as used, but the kernel gives them up on demand."""
    names = (f"{prefix}active_file", f"{prefix}inactive_file")
    rows = (line.split() for line in read(group / "memory.stat").splitlines())
    return sum(int(row[1]) for row in rows if row and row[0] in names)

"""The memory and CPU limits that a container puts on this process (cgroups v1 and v2)."""

from pathlib import Path

from vlm_demo.core.cgroups import cpu_quota, groups, numbers, read

__all__ = ["cpu_quota", "free_memory"]

_MEMORY_FILES = (  # limit, use, and the prefix of the totals in memory.stat
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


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

from vlm_demo.core.cgroups import cpu_quota, free_memory


def machine(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_the_tightest_ancestor_counts_and_the_page_cache_does_not(tmp_path):
    files = {
        "pod/memory.max": "1000",
        "pod/memory.current": "900",
        "pod/memory.stat": "anon 300\nactive_file 200\ninactive_file 400",
        "pod/cpu.max": "250000 100000",
        "pod/app/memory.max": "5000",
        "pod/app/cpu.max": "max 100000",
    }
    root = machine(tmp_path, "0::/pod/app", files)
    assert (free_memory(root), cpu_quota(root)) == (700, 2)


def test_version_one_with_the_group_mounted_as_the_root(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": "1000",
        "memory/memory.usage_in_bytes": "600",
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    root = machine(tmp_path, "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f", files)
    assert (free_memory(root), cpu_quota(root)) == (500, 1)


def test_no_limits(tmp_path):
    assert (free_memory(tmp_path), cpu_quota(tmp_path)) == (None, None)
    files = {"memory.max": "max", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}
    root = machine(tmp_path, "1:cpu:/\n0::/", files)
    assert (free_memory(root), cpu_quota(root)) == (None, None)

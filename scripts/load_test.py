"""Puts a real server under mixed load, and exits with 1 if it misbehaves. See docs/load.md."""

import argparse
import sys
import tempfile
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--requests", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the servers' logs in")
    flags = parser.parse_args()
    if not 1 <= flags.users <= 64 or flags.requests < 4:
        parser.error("use 1 to 64 users and at least 4 requests")

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the tests' miniatures
    from scripts.load.run import run_load

    with tempfile.TemporaryDirectory(prefix="vlm-demo-load-") as scratch:
        folder = (flags.keep or Path(scratch)).resolve()
        report = run_load(folder, flags.users, flags.requests, flags.seed)
    print(report.table())
    for check, detail in report.failures:
        print(f"FAILED, {check}: {detail}")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())

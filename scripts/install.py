"""Runs `pip install` with PyTorch's CPU build where no NVIDIA GPU would use the CUDA one.

    python scripts/install.py [--torch auto|cpu|pypi] [--torch-index URL] PIP_ARGUMENTS...

Run it with the environment's own Python. It needs only pip.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

TORCH_INDEX = "https://download.pytorch.org/whl"
REQUIREMENTS = Path(__file__).resolve().parents[1] / "requirements.txt"
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
CONNECT_S, LISTING_S = 5, 20
# The libraries' own test programs and C++ headers, and Arrow's network service.
UNUSED = (
    *("torch/test", "torch/include", "torch/bin/test_*", "torch/bin/*Test", "torch/bin/protoc*"),
    *("pandas/tests", "pyarrow/tests", "pyarrow/include", "pyarrow/lib*_flight.so*"),
)

Pins = dict[str, str]  # package: version


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", choices=("auto", "cpu", "pypi"), default="auto")
    parser.add_argument("--torch-index", default=TORCH_INDEX, help="or a mirror of it")
    options, for_pip = parser.parse_known_args()
    torch, vision = installed("torch"), installed("torchvision")
    # On other systems PyPI's build has no CUDA in it.
    small = options.torch != "pypi" and sys.platform == "linux" and not torch
    small = small and (options.torch == "cpu" or not has_nvidia_gpu())
    build = "cpu" if small else build_of(torch)
    index = f"{options.torch_index.rstrip('/')}/{build}"
    # Bytecode for everything would add 0.3 GB. Python compiles what it uses, and keeps that.
    bytecode = "--no-compile" if small and "--compile" not in for_pip else "--compile"
    pins = {"torch": torch} if is_recent(torch) else {}
    if pins and vision and build_of(vision) == build:
        pins["torchvision"] = vision
    elif build and (pair := fetch_pair(index, build, pins.get("torch"), bytecode)):
        pins = pair
    elif build and (torch or options.torch == "cpu"):
        wanted = f"torchvision for torch {torch}" if pins else f"{build} build of torch"
        sys.exit(f"No {wanted} came from {index}. Name a mirror, or use a new environment.")
    elif build:
        print(f"No CPU build of torch came from {index}; taking PyPI's, 5 GB larger.", flush=True)
        small, bytecode = False, "--compile"
    if code := subprocess.call([*PIP, "install", bytecode, *for_pip, *as_requirements(pins)]):
        return code
    if small:
        remove_unused(Path(sysconfig.get_path("platlib")))
    return 0


def has_nvidia_gpu(root: Path = Path("/")) -> bool:
    """A card with no driver yet counts. Under WSL, only nvidia-smi shows one."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        if vendor.startswith("0x10de") and kind.startswith("0x03"):
            return True
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    return bool(shutil.which("nvidia-smi")) and output_of("nvidia-smi", "-L").startswith("GPU")


def fetch_pair(index: str, build: str, torch: str | None, bytecode: str) -> Pins:
    """The newest torch of this build that has its torchvision, or the torchvision for `torch`.

    Both are named in full, as pip would gladly pair one with the other's CUDA build from PyPI.
    """
    visions = offered("torchvision", index, build)
    torches = [torch] if torch else offered("torch", index, build) if visions else []
    for each in filter(is_recent, torches):
        _, minor, patch = release(each)
        pair = {"torch": each, "torchvision": f"0.{minor + 15}.{patch}+{build}"}
        if pair["torchvision"] in visions:
            install = [*PIP, "install", "--no-deps", bytecode, "--index-url", index]
            return {} if subprocess.call([*install, *as_requirements(pair)]) else pair
    return {}


def offered(package: str, index: str, build: str) -> list[str]:
    """Newest first. pip knows the proxies, the local wheels and what suits this Python."""
    impatient = "--retries", "0", "--timeout", str(CONNECT_S)
    listing = output_of(*PIP, "index", "versions", package, "--index-url", index, *impatient)
    versions = listing.partition("Available versions:")[2].partition("\n")[0]
    return [each for each in versions.replace(",", " ").split() if build_of(each) == build]


def remove_unused(packages: Path) -> None:
    for path in [path for pattern in UNUSED for path in packages.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=LISTING_S).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def is_recent(torch: str) -> bool:
    oldest = re.findall(r"^torch>=(\S+)", REQUIREMENTS.read_text(), re.MULTILINE)[0]
    return release(torch) >= release(oldest)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def build_of(version: str) -> str:
    """Such as cpu, cu126 or rocm7.1. PyPI's has no name."""
    return version.partition("+")[2]


def as_requirements(pins: Pins) -> list[str]:
    return [f"{package}=={version}" for package, version in pins.items()]


if __name__ == "__main__":
    sys.exit(main())

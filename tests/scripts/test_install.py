"""The real pip, in an empty environment, with stand-ins for PyPI and PyTorch's index."""

import os
import socket
import subprocess
import sys
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pip
import pytest

from scripts import install

WHEELS = {
    "pypi": {
        "app-1.0": ["torch>=2.11", "torchvision>=0.26"],
        "nvidia-1.0": [],
        "torch-2.13.0": ["nvidia"],
        "torch-2.14.1": ["nvidia"],
        "torchvision-0.28.0": ["torch==2.13.0"],
        "torchvision-0.29.1": ["torch>=2.14.0"],
    },
    "whl/cpu": {
        "torch-2.10.0+cpu": [],
        "torch-2.12.0+cpu": [],
        "torch-2.13.0+cpu": [],
        "torch-2.14.1+cpu": [],  # its torchvision is not out yet
        "torchvision-0.27.0+cpu": ["torch==2.12.0"],
        "torchvision-0.28.0+cpu": ["torch==2.13.0"],
    },
}
FROM_PYPI = {"app-1.0", "nvidia-1.0", "torch-2.14.1", "torchvision-0.29.1"}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="PyPI's build is small elsewhere")


def write_wheel(index, stem, needs):
    name, version = stem.split("-")
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(index / name / f"{stem}-py3-none-any.whl", "w") as wheel:
        about = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        about += [f"Requires-Dist: {need}" for need in needs]
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(about))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
        for file in ("__init__.py", "test/big", "bin/torch_shm_manager"):
            wheel.writestr(f"{name}/{file}", "")


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    root = tmp_path_factory.mktemp("indexes")
    for index, wheels in WHEELS.items():
        for stem, needs in wheels.items():
            write_wheel(root / index, stem, needs)
    handler = partial(SimpleHTTPRequestHandler, directory=root)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Environment:
    def __init__(self, folder, indexes):
        venv.create(folder, symlinks=True)
        self.python, self.indexes = folder / "bin/python", indexes
        self.packages = next(folder.glob("lib/*/site-packages"))
        (self.packages / "pip").symlink_to(Path(pip.__file__).parent)
        self.env = {name: value for name, value in os.environ.items() if "PIP_" not in name}
        self.env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": f"{indexes}/pypi"}
        self.env |= {"PIP_NO_CACHE_DIR": "1", "PYTHONPATH": "", "no_proxy": "127.0.0.1"}

    def having(self, *stems):
        for stem in stems:
            index = "whl/cpu" if "+" in stem else "pypi"
            file = f"{self.indexes}/{index}/{stem.split('-')[0]}/{stem}-py3-none-any.whl"
            command = [self.python, "-m", "pip", "install", "--no-deps", file]
            subprocess.run(command, env=self.env, check=True)

    def install(self, *flags, gpu=False, index=None):
        script = (
            "import sys; from scripts import install; install.CONNECT_S = 1\n"
            f"install.has_nvidia_gpu = lambda: {gpu}; sys.exit(install.main())"
        )
        flags = ("--torch-index", index or f"{self.indexes}/whl", *flags, "app")
        options = {"cwd": install.REQUIREMENTS.parent, "env": self.env, "timeout": 60}
        command = [self.python, "-c", script, *flags]
        return subprocess.run(command, capture_output=True, text=True, **options)

    @property
    def holds(self):
        return {path.stem for path in self.packages.glob("*.dist-info")}


@pytest.fixture
def environment(tmp_path, indexes):
    return Environment(tmp_path, indexes)


@on_linux
@pytest.mark.slow
def test_with_no_gpu_it_takes_the_newest_cpu_pair_and_trims_it(environment):
    environment.env["PIP_EXTRA_INDEX_URL"] = environment.env["PIP_INDEX_URL"]  # newer, with CUDA
    assert environment.install().returncode == 0
    assert environment.holds == {"app-1.0", "torch-2.13.0+cpu", "torchvision-0.28.0+cpu"}
    assert not (environment.packages / "torch/test").exists()
    assert (environment.packages / "torch/bin/torch_shm_manager").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "gpu"), [([], True), (["--torch", "pypi"], False)])
def test_a_gpu_or_a_flag_keeps_cuda(environment, flags, gpu):
    assert environment.install(*flags, gpu=gpu).returncode == 0
    assert environment.holds == FROM_PYPI


@on_linux
@pytest.mark.slow
def test_an_index_that_never_answers_gives_way_to_pypi(environment, tmp_path):
    write_wheel(tmp_path / "wheels", "torch-2.13.0+cpu", [])  # no use without its torchvision
    environment.env["PIP_FIND_LINKS"] = str(tmp_path / "wheels/torch")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = environment.install(index=f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert (result.returncode, environment.holds) == (0, FROM_PYPI)
    assert "taking PyPI's" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["torch-2.12.0+cpu"], {"torch-2.12.0+cpu", "torchvision-0.27.0+cpu"}),
        (
            ["torch-2.13.0+cpu", "torchvision-0.28.0"],
            {"torch-2.13.0+cpu", "torchvision-0.28.0+cpu"},
        ),
        (["torch-2.13.0"], {"torch-2.13.0", "torchvision-0.28.0", "nvidia-1.0"}),
        (["torch-2.10.0+cpu"], {"torch-2.13.0+cpu", "torchvision-0.28.0+cpu"}),  # too old to stay
    ],
)
def test_an_installed_torch_keeps_its_build_and_gets_its_own_torchvision(
    environment, before, after
):
    environment.having(*before)
    assert environment.install().returncode == 0
    assert environment.holds == {"app-1.0", *after}
    assert (environment.packages / "torch/test").exists()


@pytest.mark.slow
def test_an_installed_torch_with_no_torchvision_to_match_is_left_alone(environment):
    environment.having("torch-2.14.1+cpu")
    result = environment.install()
    assert (result.returncode, environment.holds) == (1, {"torch-2.14.1+cpu"})
    assert "No torchvision for torch 2.14.1+cpu" in result.stderr


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({}, False),
        ({"dev/nvidia0": ""}, True),
        ({"sys/bus/pci/devices/1/vendor": "0x10de", "sys/bus/pci/devices/1/class": "0x0302"}, True),
        ({"sys/bus/pci/devices/1/vendor": "0x1002", "sys/bus/pci/devices/1/class": "0x03"}, False),
        ({"nvidia-smi": "#!/bin/sh\necho 'GPU 0: NVIDIA RTX A2000'"}, True),
        ({"nvidia-smi": "#!/bin/sh\necho 'No devices found.'"}, False),
    ],
)
def test_finding_a_gpu(tmp_path, monkeypatch, files, found):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert install.has_nvidia_gpu(tmp_path) == found

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

import dafrcnn_ext

from .conftest import ROOT

BUILD = "import sys, setuptools.build_meta as backend; getattr(backend, sys.argv[1])(sys.argv[2])"


def ignore_generated(directory, names):
    top_level = ("runs", "datasets", "output") if directory == str(ROOT) else ()
    return shutil.ignore_patterns(".*", "*.egg-info", *top_level)(directory, names)


def test_a_wheel_built_from_the_sdist_holds_the_configs_and_the_templates(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignore_generated)
    subprocess.run([sys.executable, "-c", BUILD, "build_sdist", tmp_path], cwd=source, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    unpacked = next((tmp_path / "unpacked").iterdir())
    subprocess.run(
        [sys.executable, "-c", BUILD, "build_wheel", tmp_path], cwd=unpacked, check=True, capture_output=True
    )
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    configs = {f"dafrcnn_ext/{file.relative_to(ROOT)}" for file in ROOT.glob("configs/**/*.yaml")}
    templates = {str(file.relative_to(ROOT)) for file in ROOT.glob("dafrcnn_ext/**/*.html")}
    assert configs | templates | {"dafrcnn_ext/py.typed", "dafrcnn_cli/main.py"} <= names
    assert f"dafrcnn_ext-{dafrcnn_ext.__version__}.dist-info/METADATA" in names


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import sys; sys.modules['detectron2'] = None", "conda-forge detectron2"),
        ("import torch; del torch.jit.script", "torch<2.16"),
    ],
)
def test_without_a_usable_detectron2_the_command_prints_one_line(fault, message):
    code = f"{fault}; from dafrcnn_cli.main import main; main(['check', 'x'])"
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert (result.returncode, message in line) == (2, True)


@pytest.fixture
def make_env(tmp_path):
    """A function that runs `make env` on a copy of the Makefile, with stubs for conda and for the NVIDIA driver."""
    for name in ("Makefile", "environment.yml", "setup.py", "dafrcnn_ext/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    stubs = {
        "nvidia-smi": 'echo "$GPU_LIST"',
        "python": "true",
        "conda": 'mkdir .conda && cp "$8" .conda/specification && ! grep -q "$UNSOLVABLE" "$8"',
    }
    for name, command in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)

    def run_make(*arguments, gpu_list="", unsolvable="no such package"):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPU_LIST": gpu_list, "UNSOLVABLE": unsolvable}
        command = ["make", "env", "CONDA=conda", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run_make


@pytest.mark.parametrize(("gpu_list", "device"), [("GPU 0: NVIDIA", "cuda"), ("No devices were found", "cpu")])
def test_make_env_takes_the_build_for_the_machine_and_names_it(gpu_list, device, make_env, tmp_path):
    assert f"has the {device} build" in make_env(gpu_list=gpu_list).stdout
    assert f"detectron2 0.6.* {device}*" in (tmp_path / ".conda/specification").read_text()


def test_make_env_keeps_the_chosen_cpu_build_and_never_falls_back_to_it(make_env, tmp_path):
    machine = {"gpu_list": "GPU 0: NVIDIA", "unsolvable": "detectron2 .* cuda"}
    failed = make_env(**machine)
    assert (failed.returncode, "DEVICE=cpu" in failed.stderr, (tmp_path / ".conda").exists()) == (2, True, False)
    assert make_env("DEVICE=cpu", **machine).returncode == 0
    assert make_env("DEVICE=cuda", **machine).returncode == 2
    kept = make_env(**machine).stdout
    assert ("Installing" in kept, "has the cpu build" in kept, "DEVICE=cuda" in kept) == (False, True, True)

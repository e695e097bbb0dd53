"""Collects what a GPU machine lacks as wheels, and installs them there on top of its own torch."""

import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".gpu-wheels"
VENV = ROOT / ".venv-offline"
MOST_BYTES = 50 * 10**6

# Too large to carry. torch and torchvision bring the last four.
_ON_THE_MACHINE = {"torch", "torchvision", "onnxruntime", "pyarrow", "scipy", "numpy", "pillow", "sympy", "mpmath"}
_NEEDING_TORCH = {"onnx2torch"}
_TEST_TOOLS = ["pytest", "pytest-xdist"]
_INSTALLERS = ["pip", "editables"]
# pip takes a platform's tag literally. These reach from glibc 2.17 to 2.28, which torch's own wheels need.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def collect(python_version: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], *_TEST_TOOLS, *_INSTALLERS]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(WHEELS), "--only-binary", ":all:"]
    download += ["--python-version", python_version, *(f"--platform={each}" for each in _PLATFORMS)]

    shutil.rmtree(WHEELS, ignore_errors=True)  # so that it holds one version of each
    _run([*download, *(each for each in wanted if _name(each) not in _ON_THE_MACHINE | _NEEDING_TORCH)])
    _run([*download, "--no-deps", *(each for each in wanted if _name(each) in _NEEDING_TORCH)])
    for wheel in WHEELS.glob("*.whl"):
        if _name(wheel.name.partition("-")[0]) in _ON_THE_MACHINE:  # it came as another's dependency
            wheel.unlink()

    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS.name} has {len(sizes)} wheels for Python {python_version}, of {sum(sizes) / 10**6:.1f} MB.")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES // 10**6} MB.")


def install() -> Path:
    """The Python of an environment that has onnxfit, and sees this one's packages. Those are left as they are."""
    python, stamp = VENV / "bin" / "python", VENV / ".installed"
    names = sorted(wheel.name for wheel in WHEELS.glob("*.whl"))
    if not names:
        sys.exit(f"{WHEELS} has no wheels. Run `make gpu-wheels` where there is a network, and bring that folder.")
    made_from = "\n".join([sys.executable, str(ROOT), *names, (ROOT / "pyproject.toml").read_text()])
    if stamp.exists() and stamp.read_text() == made_from:
        return python

    _run([sys.executable, "-m", "venv", "--clear", "--without-pip", str(VENV)])
    _share_packages(next(VENV.glob("lib/python*/site-packages")))
    pip = next(WHEELS.glob("pip-*.whl")) / "pip"  # it runs from its wheel, as the machine may have none
    offline = ["--no-index", "--find-links", str(WHEELS), "--no-cache-dir", "--disable-pip-version-check"]
    command = [
        str(python),
        str(pip),
        "install",
        "--quiet",
        "--no-compile",
        *offline,
        "--editable",
        str(ROOT),
        *_TEST_TOOLS,
    ]
    _run(command, f"{sys.executable} must have these already: {', '.join(sorted(_ON_THE_MACHINE))}.")
    stamp.write_text(made_from)
    return python


def _share_packages(packages: Path) -> None:
    # `--system-site-packages` would miss them where this Python is that of a virtual environment too.
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (packages / "machine.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))
    # Some packages install a folder of one of these names, which would hide ours, since ours have no `__init__.py`.
    for name in ("tests", "benchmarks"):
        (packages / f"{name}.py").write_text(f"__path__ = [{str(ROOT / name)!r}]\n")


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _run(command: list[str], advice: str = "") -> None:
    if subprocess.run(command, env=os.environ | {"PIP_ROOT_USER_ACTION": "ignore"}).returncode:
        sys.exit(f"This failed: {' '.join(command)}\n{advice}".strip())

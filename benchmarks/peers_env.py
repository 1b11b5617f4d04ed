"""The peers' own environment. It sees the packages of the one that made it, torch among them, and changes none."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

DEBIAN = ["g++", "pkg-config", "libopencv-dev", "libturbojpeg0-dev", "ffmpeg"]
PACKAGES = ["nvidia-dali-cuda130==2.4.0", "litdata==0.2.76", "webdataset==1.0.2", "spdl==0.8.0"]
FFCV = "ffcv==1.0.2"
# Named here because FFCV asks for the OpenCV that needs a display's libraries.
FFCV_NEEDS = ["opencv-python-headless", "numba", "terminaltables", "pytorch_pfn_extras", "fastargs", "assertpy", "tqdm"]


def install_system_packages() -> None:
    tools = all(map(shutil.which, ["pkg-config", "g++", "ffmpeg"]))
    if tools and subprocess.run(["pkg-config", "--exists", "opencv4", "libturbojpeg"]).returncode == 0:
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit(f"FFCV and SPDL need Debian's {', '.join(DEBIAN)}. Install them, or pass --no-peers.")
    for command in ["update"], ["install", "--yes", "--no-install-recommends", *DEBIAN]:
        subprocess.run(["apt-get", *command], stdout=sys.stderr, check=True)


def enter(folder: Path) -> None:
    """Make the environment if need be, and start the running script again in it."""
    if Path(sys.prefix).resolve() == folder.resolve():
        return
    python, finished = folder / "bin" / "python", folder / ".finished"
    wanted = " ".join([sys.version, sys.prefix, *PACKAGES, FFCV, *FFCV_NEEDS])
    install_system_packages()
    if not finished.exists() or finished.read_text() != wanted:
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "project.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
        for arguments in [*PACKAGES, *FFCV_NEEDS], ["--no-deps", FFCV]:
            pip = [python, "-m", "pip", "--disable-pip-version-check", "install", *arguments]
            subprocess.run(pip, stdout=sys.stderr, check=True)
        finished.write_text(wanted)
    os.execve(python, [python, *sys.argv], {**os.environ, "LITDATA_DISABLE_VERSION_CHECK": "1"})

"""Download the kernels that vLLM and SGLang serve with, for the scoreboard. Installs nothing, and needs no GPU.

pip downloads 700 MB of wheels, of which 300 MB are unpacked and kept.
"""

from __future__ import annotations

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from scoreboard.peers import wheels

# The libraries use Python's stable ABI, so these wheels serve whichever Python runs the scoreboard.
_TAGS = ["--python-version=3.12", "--implementation=cp"]
_TAGS += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_34", "_2_28", "2014")]


def download(target: Path) -> None:
    if importlib.util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
    elif found := shutil.which("pip") or shutil.which("pip3"):
        pip = [found]
    else:
        raise ValueError("this needs pip; with uv, run it as `uv run --with pip python benchmarks/fetch_peers.py`")
    pins = [f"{name}=={version}" for name, version in wheels.VERSIONS.items()]
    command = [*pip, "download", "--no-deps", "--only-binary=:all:", *_TAGS, f"--dest={target}", *pins]
    if status := subprocess.run(command, check=False).returncode:
        raise ValueError(f"pip download ended with status {status}")


def find_wheel(source: Path, name: str) -> Path:
    pattern = f"{name.replace('-', '_')}-{wheels.VERSIONS[name]}-*.whl"
    if not (found := sorted(source.glob(pattern))):
        raise ValueError(f"{source} holds no {pattern}")
    return found[0]


def unpack(wheel: Path, places: Mapping[str, str], target: Path) -> None:
    with ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/") and ".." not in name.split("/")]
        for wanted, place in places.items():
            members = [name for name in files if (name.startswith(wanted) if wanted.endswith("/") else name == wanted)]
            if not members:
                raise ValueError(f"{wheel.name} has no {wanted}")
            for member in members:
                path = target / (place + member.removeprefix(wanted))
                path.parent.mkdir(parents=True, exist_ok=True)
                unfinished = path.with_name(f"{path.name}.part")  # Half a library would crash whoever loads it.
                with archive.open(member) as source, unfinished.open("wb") as sink:
                    shutil.copyfileobj(source, sink)
                unfinished.replace(path)


def fetch(target: Path, source: Path | None) -> None:
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target) as scratch:
        if source is None:
            download(source := Path(scratch))
        for wheel, places in [(find_wheel(source, name), places) for name, places in wheels.CONTENTS.items()]:
            unpack(wheel, places, target)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-dir", type=Path, metavar="DIR", help=f"where they go (default: {wheels.DEFAULT_HELP})")
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="take the wheels from here, and download nothing")
    args = parser.parse_args(argv)
    target = args.peers_dir or wheels.folder()
    try:
        fetch(target, args.wheels)
    except (ValueError, OSError, BadZipFile) as error:
        parser.error(str(error))
    print(f"The peers are in {target}")


if __name__ == "__main__":
    main()

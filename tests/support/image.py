"""The Dockerfile without Docker: bubblewrap runs its steps, with this system in place of the base image."""

import os
import re
import shlex
import shutil
import string
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_SYSTEM = [Path(folder) for folder in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", sys.base_prefix)]


@dataclass
class Image:
    root: Path
    env: dict = field(default_factory=lambda: {"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"})
    settings: dict = field(default_factory=dict)  # USER and so on

    def sandbox(self, writable, visible=_SYSTEM):
        """The start of a command. It sees neither the checkout nor the tests' own environment."""
        for folder in [*_SYSTEM, *map(Path, ["/proc", "/dev", "/tmp", "/var/run/secrets"])]:
            (self.root / folder.relative_to("/")).mkdir(parents=True, exist_ok=True)
        mounts = [word for folder in filter(Path.exists, visible) for word in ("--ro-bind", folder, folder)]
        root = "--bind" if writable else "--ro-bind", self.root, "/"
        return [
            shutil.which("bwrap"),
            *root,
            *mounts,
            "--unshare-pid",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--chdir",
            "/",
        ]


def build(folder, **given):
    stages = _read_dockerfile()

    def build_stage(name):
        if name not in stages:
            return Image(Path(tempfile.mkdtemp(dir=folder)))
        parent, *steps = stages[name]
        image, declared = build_stage(parent), {}
        for instruction, text in steps:
            if instruction == "ARG":
                key, _, default = text.partition("=")
                declared[key] = given.get(key, default)
            elif instruction == "ENV":
                image.env |= (pair.split("=", 1) for pair in shlex.split(string.Template(text).substitute(image.env)))
            elif instruction == "COPY":
                words = text.split()
                source = build_stage(words.pop(0).partition("=")[2]).root if "--from=" in text else CHECKOUT
                _copy([source / word.lstrip("/") for word in words[:-1]], image.root / words[-1].lstrip("/"))
            elif instruction == "RUN":
                _run(image, text, declared)
            else:
                image.settings[instruction] = text
        return image

    image = build_stage("")
    image.root.chmod(0o755)
    return image


def _read_dockerfile():
    """Each stage's parent and steps. The last stage has no name."""
    stages, lines = {}, (CHECKOUT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    for instruction, text in re.findall(r"^([A-Z]+) (.*)", lines, re.MULTILINE):
        if instruction == "FROM":
            parent, _, name = text.partition(" AS ")
            steps = stages[name] = [parent]
        else:
            steps.append((instruction, text))
    return stages


def _copy(sources, target):
    target.mkdir(parents=True, exist_ok=True)
    for source in sources:
        shutil.copytree(source, target, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, target)


def _run(image, script, arguments):
    if script.startswith("apt-get "):  # this system has to have those packages
        return
    # pip may be set up by files and variables from anywhere on this machine.
    own = "proc", "dev", "tmp", "sys", "venv", "src", "wheels", "cache"
    visible = [path for path in Path("/").iterdir() if path.is_dir() and path.name not in own]
    command = [*image.sandbox(writable=True, visible=visible), "--tmpfs", "/tmp"]
    if objects := os.environ.get("CCACHE_DIR"):  # which CI's builds share
        command += ["--bind-try", objects, objects]
    command += ["sh", "-c", script]
    subprocess.run(command, env=os.environ | image.env | arguments, check=True)

"""Another commit of samebit as a peer: built once from the git checkout, and run on this environment's packages."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from samebit.base.errors import FatalError


@dataclass(frozen=True, slots=True)
class Commit:
    """A commit of samebit, and the checkout that has it."""

    checkout: Path
    hash: str


def find_commit(revision: str) -> Commit:
    """In the checkout that the working folder is in."""
    if (top := _git("rev-parse", "--show-toplevel")) is None:
        raise FatalError(f"--commit needs a git checkout of samebit, and {Path.cwd()} is not in one")
    if (found := _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")) is None:
        raise FatalError(f"the checkout {top} has no commit {revision}")
    if not re.search(r'^name = "samebit"$', _git("show", f"{found}:pyproject.toml") or "", re.MULTILINE):
        raise FatalError(f"the commit {revision} of {top} is not one of samebit")
    return Commit(Path(top), found)


def python_for(commit: Commit, folder: Path) -> str:
    """The interpreter of a new virtual environment in `folder`, which has the commit's samebit.

    PYTHONPATH would not do, since an editable install's import hook comes before it. A .pth file installs that hook,
    and Python reads none in a folder that another .pth file has added.
    """
    first, last = [str(_build(commit))], [os.path.abspath(path) for path in sys.path if path]
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "samebit.pth").write_text(f"import sys; sys.path[:] = {first!a} + sys.path + {last!a}\n")
    return str(folder / "bin" / "python")


def _build(commit: Commit) -> Path:
    """The folder that it is installed in, without its dependencies. One that exists is complete."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samebit", "commits").absolute()
    built = cache / f"{commit.hash}-{sysconfig.get_config_var('SOABI')}"
    if built.exists():
        return built
    print(f"building {commit.hash[:7]} into {built}; this takes a few minutes, once", file=sys.stderr)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            source, target = Path(scratch, "source.tar"), Path(scratch, "target")
            archive = ["git", "archive", "--prefix=samebit/", f"--output={source}", commit.hash]
            subprocess.run(archive, cwd=commit.checkout, check=True)
            install = ["install", "--quiet", "--disable-pip-version-check", "--no-deps", f"--target={target}"]
            subprocess.run([sys.executable, "-P", "-m", "pip", *install, source], stdout=sys.stderr, check=True)
            if not built.exists():  # another run may have been quicker
                target.rename(built)
    except subprocess.CalledProcessError:
        raise FatalError(f"cannot build {commit.hash[:7]}; the lines above say why") from None
    except OSError as error:
        raise FatalError(f"cannot build in {cache}: {error.strerror}") from None
    return built


def _git(*arguments: str) -> str | None:
    """What it prints, or None if it fails."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        raise FatalError("--commit needs git") from None
    return None if done.returncode else done.stdout.strip()

"""Runs the demo, the tests or the linters in an environment that it sets up itself. Needs only Python.

    python run.py demo [policy ...]
    python run.py test [pytest's arguments]
    python run.py lint

Put `--with REQUIREMENT` before the command for a particular JAX, as in `python run.py --with "jax[cuda13]" demo`.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
COMMANDS = {
    "demo": (".", [["mpjax"]]),
    "test": (".[test]", [["pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]]),
    "lint": (".[test]", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]),
}


def environment(project: str, requirements: list[str]) -> Path:
    """The interpreter of an environment with the project installed. Each Python and set of requirements has its own."""
    folder = ROOT / ".venvs" / hashlib.sha256(repr((sys.version, requirements)).encode()).hexdigest()[:8]
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    print(f"Installing {' '.join([project, *requirements])} in {folder}", flush=True)
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--editable", project, *requirements], cwd=ROOT, check=True
    )
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--with", dest="requirements", action="append", default=[], metavar="REQUIREMENT")
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    project, modules = COMMANDS[options.command]
    python = environment(project, options.requirements)
    return max(subprocess.run([python, "-m", *module, *options.arguments], cwd=ROOT).returncode for module in modules)


if __name__ == "__main__":
    sys.exit(main())

"""Finds the user's own line behind an equation."""

import functools
import linecache
import os
import pathlib
import sys
import sysconfig
from typing import Any, NamedTuple

import jax

from mpjax._transform.api import program

_MPJAX = str(pathlib.Path(__file__).parents[1]) + os.sep
_JAX = str(pathlib.Path(jax.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class Source(NamedTuple):
    """A place in the user's code, or in a library's if the whole model is installed.

    Attributes:
        file: The file's path, or a notebook cell such as `In[3]`.
        line: The line's number.
        code: Its text, if it can be read.
    """

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def source_of(steps: list[Any]) -> Source | None:
    """The innermost frame outside installed libraries, given a step and then the steps around it."""
    frames = []
    for step in steps:
        for frame in getattr(step.source_info.traceback, "frames", ()):
            if frame.file_name == program.__file__:  # what lies beyond called the report, not the operation
                break
            frames.append(frame)
    frames = [frame for frame in frames if not frame.file_name.startswith((_JAX, _MPJAX))]
    if not frames:
        return None
    frame = next((frame for frame in frames if not _is_installed(frame.file_name)), frames[0])
    code = linecache.getline(frame.file_name, frame.line_num).strip()
    return Source(_cell(frame.file_name) or frame.file_name, frame.line_num, code)


@functools.cache
def _is_installed(file: str) -> bool:
    folders = pathlib.PurePath(file).parts
    return file.startswith((_STANDARD, "<frozen")) or "site-packages" in folders or "dist-packages" in folders


def _cell(file: str) -> str | None:
    """IPython compiles each cell under a file name that means nothing to its user."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    named = shell and shell.compile.format_code_name(file)
    return named[1] if named else None

"""Finds the user's own line behind an equation."""

import functools
import itertools
import linecache
import os
import pathlib
import sys
import sysconfig
import traceback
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
    """The innermost frame outside installed libraries, given a step and then the steps around it.

    Failing that, the innermost in an installed model, or else the line that asked for the report.
    """
    places = list[tuple[str, int]]()
    for step in steps:
        stack = ((frame.file_name, frame.line_num) for frame in getattr(step.source_info.traceback, "frames", ()))
        # What lies beyond the transform called the report, not the operation.
        places += itertools.takewhile(lambda place: place[0] != program.__file__, stack)
    places = [place for place in places if not _is_framework(place[0])]
    callers = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    own = (place for place in places or callers if not _is_installed(place[0]) and not _is_framework(place[0]))
    if not (place := next(itertools.chain(own, places), None)):
        return None
    file, line = place
    return Source(_cell(file) or file, line, linecache.getline(file, line).strip())


@functools.cache
def _is_framework(file: str) -> bool:
    """Whether a line there says nothing about the model. Every Keras layer multiplies on the same one."""
    is_layers = _is_installed(file) and not {"haiku", "keras"}.isdisjoint(pathlib.PurePath(file).parts)
    return is_layers or file.startswith((_JAX, _MPJAX))


@functools.cache
def _is_installed(file: str) -> bool:
    folders = pathlib.PurePath(file).parts
    return file.startswith((_STANDARD, "<frozen")) or "site-packages" in folders or "dist-packages" in folders


def _cell(file: str) -> str | None:
    """IPython compiles each cell under a file name that means nothing to its user."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    named = shell and shell.compile.format_code_name(file)
    return named[1] if named else None

"""Whose code a source file is, so that a message can point to the user's own."""

import os
import sysconfig

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_library(file: str) -> bool:
    return file.startswith((_PACKAGE, *_INSTALLED, "<frozen"))

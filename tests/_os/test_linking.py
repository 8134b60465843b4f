"""Redirecting a library's calls, and calling C from a timer."""

import ctypes
import os
import subprocess
import time

import pytest

from inprocess._os import linking
from inprocess._watchdog.timer import CallTimer
from tests.harness import hold_gil, until

SOURCE = """
#include <unistd.h>
extern "C" int ask() { return getppid(); }
extern "C" { long seen[2]; void note(long a, long b) { seen[0] = a, seen[1] = b; } }
"""


def build(folder, *flags):
    (folder / "own.cc").write_text(SOURCE)
    command = ["g++", "-shared", "-fPIC", *flags, "own.cc", "-o", "libown.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libown.so"))


@pytest.mark.parametrize("flags", ["-Wl,-z,norelro", "-Wl,-z,relro,-z,now"])
def test_call_is_redirected_also_where_the_table_is_read_only(tmp_path, flags):
    library, replacement = build(tmp_path, flags), ctypes.CFUNCTYPE(ctypes.c_int)(lambda: -7)
    with linking.redirected(library, "getppid", replacement):
        assert library.ask() == -7
    assert library.ask() == os.getppid()
    assert not linking.can_redirect(library, "getuid")


def test_timer_calls_once_while_the_gil_is_held(tmp_path):
    library = build(tmp_path)
    seen = (ctypes.c_long * 2).in_dll(library, "seen")
    timer = CallTimer(ctypes.cast(library.note, ctypes.c_void_p).value, 1 << 40, 5)
    timer.set(time.monotonic() + 0.05)
    hold_gil(1)
    assert list(seen) == [1 << 40, 5]
    until(lambda: timer.has_returned)
    seen[0] = 0
    timer.fire()
    time.sleep(0.05)
    timer.delete()
    assert seen[0] == 0

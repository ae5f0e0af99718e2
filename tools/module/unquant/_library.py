"""Calls into libunquant, whose functions are in interface.cpp. ctypes releases the GIL for each."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """As in the program's --json. docs/findings.md explains each code."""

    severity: str
    code: str
    message: str
    file: str | None = None
    tensor: str | None = None
    allowed: bool = False

    def __str__(self) -> str:
        return f"{self.file + ': ' if self.file else ''}{self.message} [{self.code}]"


class Error(Exception):
    """Every failure of this module. `findings` says what went wrong."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join([str(each) for each in self.findings if each.severity == "error"][:5])


def usage_error(message: str) -> Error:
    return Error([Finding("error", "usage", message)])


def installed_library() -> str:
    """The wheel keeps it with the program's libraries, wherever the installer has put those."""
    from importlib.metadata import files

    (file,) = (each for each in files("unquant") or () if each.name == "libunquant.so")
    return str(file.locate())


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(os.environ.get("UNQUANT_LIBRARY") or installed_library())
    for name, result, arguments in (
        ("pause_calls", None, ()),
        ("resume_calls", None, ()),
        ("new_stop", c_void_p, ()),
        ("request_stop", None, (c_void_p,)),
        ("free_stop", None, (c_void_p,)),
        ("open", c_void_p, (c_void_p, c_char_p, c_void_p, c_uint64, c_void_p)),
        ("read", c_void_p, (c_void_p, c_void_p, c_uint64, c_char_p, c_char_p, c_void_p)),
        ("close", None, (c_void_p,)),
        ("free_report", None, (c_void_p,)),
    ):
        function = getattr(loaded, f"unquant_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def before_fork() -> None:
    """Waits for the calls that are under way, without the GIL, which their server may need."""
    forking.has_paused = library.cache_info().currsize > 0
    if forking.has_paused:
        library().unquant_pause_calls()


def after_fork() -> None:
    if forking.has_paused:
        library().unquant_resume_calls()


forking = threading.local()
os.register_at_fork(before=before_fork, after_in_parent=after_fork)


def take_report(address: int) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(ctypes.string_at(address))
    library().unquant_free_report(address)
    report["findings"] = [Finding(**each) for each in report["findings"]]
    return report


def call_patiently(call: Callable[[int | None], int | None], keep: object = None) -> int | None:
    """Runs `call(stop)` so that Ctrl-C ends it. `keep` is what the call uses by its address.

    Python handles a signal only on the main thread, and only between calls. So the main thread
    hands the call to another one, and waits where it can be interrupted.
    """
    if threading.current_thread() is not threading.main_thread():
        return call(None)
    stop, results, done = library().unquant_new_stop(), [], threading.Event()

    def work(_kept: object) -> None:
        try:
            results.append(call(stop))
        finally:
            done.set()

    try:
        threading.Thread(target=work, args=(keep,), name="unquant").start()
        done.wait()
    except BaseException:
        # The thread keeps `call` and `keep` alive until it has stopped.
        library().unquant_request_stop(stop)
        raise
    library().unquant_free_stop(stop)
    return results[0]


class Handle:
    """An open model, which closes when no read and no `Model` refers to it any more."""

    def __init__(self) -> None:
        self.address = c_void_p()
        self._close = library().unquant_close

    def __del__(self) -> None:
        if self.address:
            self._close(self.address)

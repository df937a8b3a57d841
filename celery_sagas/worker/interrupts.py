"""Looking at and interrupting the thread or greenlet that runs a handler, from another."""

import ctypes
import importlib
import signal
import sys
import threading
import traceback
from functools import cache
from typing import Any

from kombu.utils.compat import detect_environment

# Nothing else in a worker uses SIGURG, and by default a process ignores it.
_SIGNAL = getattr(signal, "SIGURG", None)
_MOST_FRAMES = 20
# Holds the main thread while an interruption is on its way to it.
_signalled: set["HandlerThread"] = set()


class Interrupted(BaseException):
    """Raised where a handler is at its deadline. ``except Exception`` does not stop it."""


class HandlerThread:
    """The thread or greenlet that made this object, which another can inspect and interrupt."""

    def __init__(self) -> None:
        self._ident = threading.get_ident()
        self._environment = detect_environment()
        self._green: Any = None
        self.armed = self._is_main = False
        if self._environment != "default":
            self._green = importlib.import_module("greenlet").getcurrent()
        elif _SIGNAL and threading.current_thread() is threading.main_thread():
            self._is_main = _listen()

    def stack(self) -> str:
        frame = self._green.gr_frame if self._green else sys._current_frames().get(self._ident)
        return "".join(traceback.format_stack(frame, _MOST_FRAMES)) if frame else ""

    def interrupt(self) -> None:
        """Raise ``Interrupted`` in the thread or greenlet.

        The main thread gets a signal, which also ends a blocking call. Any other thread is
        interrupted only when it next runs Python code.
        """
        self.armed = True
        if self._green:
            # In a greenlet of its own, which must look again whether the run is still on.
            importlib.import_module(self._environment).spawn(self._kill)
        elif _SIGNAL and self._is_main:
            _signalled.add(self)
            signal.pthread_kill(self._ident, _SIGNAL)
        else:
            self._raise_later(ctypes.py_object(Interrupted))

    def disarm(self) -> None:
        self.armed = False
        _signalled.discard(self)
        if not (self._green or self._is_main):
            self._raise_later(None)

    def _kill(self) -> None:
        if self.armed:
            importlib.import_module(self._environment).kill(self._green, Interrupted)

    def _raise_later(self, error: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._ident), error)


@cache
def _listen() -> bool:
    """Install our signal handler. Returns False if the application has its own for the signal."""
    assert _SIGNAL
    if signal.getsignal(_SIGNAL) != signal.SIG_DFL:
        return False
    signal.signal(_SIGNAL, _on_signal)
    return True


def _on_signal(*_: object) -> None:
    if _signalled:
        _signalled.clear()
        raise Interrupted

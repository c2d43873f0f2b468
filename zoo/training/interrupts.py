"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import signal
import threading
from typing import Any


class Interrupts:
    """While entered, the first signal is only noted. A second one acts as usual."""

    def __init__(self) -> None:
        self.signal = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, _: Any) -> None:
        self.signal = number
        self.__exit__()

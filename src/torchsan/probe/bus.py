"""Carries happenings from where they are seen to whoever listens."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchsan.probe.episodes import NewEpisode
from torchsan.probe.patches import Patches

T = TypeVar("T")


@dataclass
class ListenerFailed:
    error: Exception


class _Thread(threading.local):
    is_muted = False


_subscribed: dict[type, list[Callable[[Any], object]]] = {}
_listeners: dict[type, list[Callable[[Any], object]]] = {}
"""Those that have not failed in this episode. The lists are replaced, never changed."""
_thread = _Thread()


def subscribe(patches: Patches, kind: type[T], listener: Callable[[T], object]) -> None:
    """The listener also hears of subclasses."""
    for table in _subscribed, _listeners:
        table[kind] = [*table.get(kind, ()), listener]
        patches.on_undo(functools.partial(_remove, table, kind, listener))


def _remove(table: dict[type, list[Any]], kind: type, listener: object) -> None:
    table[kind] = [other for other in table[kind] if other is not listener]


def publish(happening: object) -> None:
    if type(happening) is NewEpisode:
        _listeners.update(_subscribed)
    if not _thread.is_muted:
        for kind in type(happening).__mro__:
            for listener in _listeners.get(kind, ()):
                try:
                    listener(happening)
                except Exception as error:  # Our fault must not end the user's training.
                    _remove(_listeners, kind, listener)
                    publish(ListenerFailed(error))


def is_muted() -> bool:
    return _thread.is_muted


class muted:
    """What torchsan does to look into a fault is not the script's doing. A class, because every step enters it."""

    def __enter__(self) -> None:
        self._previous, _thread.is_muted = _thread.is_muted, True

    def __exit__(self, *_: object) -> None:
        _thread.is_muted = self._previous

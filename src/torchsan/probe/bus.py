"""Carry events from where they are seen to the current probe's listeners."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torchsan.compat.interception import hide_from_compiler
from torchsan.probe import core, guard
from torchsan.probe.core import Subscription, When

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


@dataclass
class ListenerFailed:
    """An error of torchsan's own has been kept from the script."""

    error: Exception


class _Thread(threading.local):
    is_muted = False


_thread = _Thread()


def subscribe(kind: type[T], listener: Callable[[T], object], when: When = When.ALWAYS) -> None:
    """Call the listener with each event of this class or a subclass, until the probe is closed."""
    _add(Subscription((kind,), listener, when, None, getattr(listener, "is_needed", None)))


def on(*kinds: type, when: When = When.ALWAYS) -> Callable[[F], F]:
    """Mark a method as a listener, for `attach`."""

    def mark(method: F) -> F:
        vars(method)["listens_to"] = kinds, when
        return method

    return mark


def only_while(is_needed: Callable[[Any], object]) -> Callable[[F], F]:
    """Let a listener or a check rest, at no cost, while it has nothing to do. The condition gets a method's `self`.

    It is asked again as the pace or the steadiness changes, shortly after each sampled step, as the count of steps
    reaches a power of two, and after `refresh`. So a listener may still be called when its condition has become false.
    """

    def mark(listener: F) -> F:
        vars(listener)["is_needed"] = is_needed
        return listener

    return mark


def is_unsteady(_: object = None) -> bool:
    """The condition of a listener that has learned all it can once the steps are steady."""
    return not core.current.episode.is_steady


def refresh() -> None:
    """Have the listeners gathered again, since one that rests is needed now."""
    core.current.episode.listeners = {}


def attach(owner: type) -> None:
    """Subscribe the marked methods of a class. Each episode begins with a new instance."""
    core.current.episode.state[owner]
    for method in vars(owner).values():
        if marked := getattr(method, "listens_to", None):
            _add(Subscription(marked[0], method, marked[1], owner, getattr(method, "is_needed", None)))


def _add(subscription: Subscription) -> None:
    core.current.subscriptions.append(subscription)
    refresh()


def is_wanted(*kinds: type) -> bool:
    """Whether anything listens to one of these in any step. An observer whose events nobody wants need not start."""
    return any(issubclass(kind, each.kinds) for kind in kinds for each in core.current.subscriptions)


def is_heard(kind: type) -> bool:
    """Whether anything listens to this kind of event in the present step. Frequent events are made only then."""
    listeners = core.current.episode.listeners.get(kind)
    return bool(_find_listeners(kind) if listeners is None else listeners) and not _thread.is_muted


def publish(event: object, even_if_muted: bool = False) -> None:
    if _thread.is_muted and not even_if_muted:
        return
    episode = core.current.episode
    listeners = episode.listeners.get(type(event))
    for subscription, listener in _find_listeners(type(event)) if listeners is None else listeners:
        try:
            listener(event)
        except Exception as error:  # Our fault must not end the user's training.
            guard.raise_if_scripts(error)
            episode.failed.append(subscription)
            episode.listeners = {}
            guard.report(error)


def _find_listeners(kind: type) -> list[tuple[Subscription, Callable[[Any], object]]]:
    episode = core.current.episode
    found = episode.listeners[kind] = [
        (each, each.function.__get__(episode.state[each.owner]) if each.owner else each.function)
        for each in core.current.subscriptions
        if issubclass(kind, each.kinds) and each.when <= episode.pace and each not in episode.failed
        if each.is_needed is None or each.is_needed(each.owner and episode.state[each.owner])
    ]
    return found


guard.listeners.append(lambda error: publish(ListenerFailed(error), even_if_muted=True))
hide_from_compiler(publish)
hide_from_compiler(is_heard)


def is_muted() -> bool:
    return _thread.is_muted


class muted:
    """Publish nothing inside: what torchsan runs to look into a fault is not the script's doing."""

    def __enter__(self) -> None:
        self._previous, _thread.is_muted = _thread.is_muted, True

    def __exit__(self, *_: object) -> None:
        _thread.is_muted = self._previous

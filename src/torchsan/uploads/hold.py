"""The state of a hold: the patches to undo, and the listeners for held uploads."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

Report = Callable[[str, str], None]
MOST_REPORTED = 20  # For each service.
ABSENT = object()


class CaughtCall:
    """A call that a patch caught. Arguments go by name, however they were passed."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def __getitem__(self, key: str | int) -> Any:
        """Return the argument of that name or position, or None if it was left out."""
        name = self.name_at(key) if isinstance(key, int) else key
        return (dict(zip(self._parameters()[0], self.args, strict=False)) | self.kwargs).get(name)

    def name_at(self, position: int) -> str:
        return self._parameters()[0][position]

    def proceed(self, **changes: Any) -> Any:
        """Call the original function with these arguments changed, as far as this version of it takes them."""
        if not changes:
            return self.function(*self.args, **self.kwargs)
        positional, takes = self._parameters()
        args = [changes.pop(name, value) for name, value in zip(positional, self.args, strict=False)]
        kwargs = self.kwargs | {name: value for name, value in changes.items() if takes(name)}
        return self.function(*args, *self.args[len(args) :], **kwargs)

    def _parameters(self) -> tuple[list[str], Callable[[str], bool]]:
        """Return the names of the positional parameters, and a test of whether a keyword is accepted."""
        import inspect

        parameters = inspect.signature(self.function).parameters
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        positional = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return positional, lambda name: takes_any or name in parameters


class Hold:
    def __init__(self) -> None:
        self.listeners: dict[object, tuple[Report, dict[str, set[str]]]] = {}
        self.folder = ""
        self.written_repos: set[str] = set()
        self._undo: list[Callable[[], object]] = []

    def add_listener(self, report: Report) -> Callable[[], None]:
        """Add a listener, and return the function that removes it. The patches are undone when the last one goes."""
        key = object()
        self.listeners[key] = report, {}

        def remove() -> None:
            self.listeners.pop(key, None)
            if not self.listeners:
                self.written_repos.clear()
                while self._undo:
                    self._undo.pop()()

        return remove

    def report(self, service: str, what: str) -> None:
        for listener, reported_by_service in list(self.listeners.values()):
            reported = reported_by_service.setdefault(service, set())
            if what not in reported and len(reported) <= MOST_REPORTED:
                reported.add(what)
                with contextlib.suppress(Exception):  # The upload is held either way, and the script must go on.
                    listener(service, what if len(reported) <= MOST_REPORTED else "further uploads")

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def set(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, ABSENT)
        setattr(owner, name, value)
        self.on_undo(lambda: delattr(owner, name) if previous is ABSENT else setattr(owner, name, previous))

    def set_variable(self, name: str, value: str | None) -> None:
        """Set an environment variable, or with None remove it."""

        def put(value: str | None) -> None:
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

        if os.environ.get(name) != value:
            self.on_undo(functools.partial(put, os.environ.get(name)))
            put(value)

    def wrap(self, root: Any, paths: str, around: Callable[[CaughtCall], Any]) -> None:
        """Send calls of functions to `around`. `paths` has their dotted names, with spaces between.

        A class stands for its `__init__`. A name that this version of the library lacks is skipped.
        """
        for path in paths.split():
            *parents, name = path.split(".")
            owner = functools.reduce(lambda parent, child: getattr(parent, child, None), parents, root)
            if isinstance(getattr(owner, name, None), type):
                owner, name = getattr(owner, name), "__init__"
            if owner is not None and callable(getattr(owner, name, None)):
                self._wrap(owner, name, around)

    def skip(self, root: Any, paths: str, service: str, what: str, result: Any = None) -> None:
        """Make functions that only upload return `result` at once."""

        def skipped(_: CaughtCall) -> Any:
            self.report(service, what)
            return result

        self.wrap(root, paths, skipped)

    def _wrap(self, owner: Any, name: str, around: Callable[[CaughtCall], Any]) -> None:
        declared = vars(owner).get(name)
        kind = type(declared) if isinstance(declared, classmethod | staticmethod) else None
        original = declared.__func__ if kind else getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if not self.listeners:  # A `from` import keeps the replacement after the hold has ended.
                return original(*args, **kwargs)
            return around(CaughtCall(original, args, kwargs))

        self.set(owner, name, kind(replacement) if kind else replacement)

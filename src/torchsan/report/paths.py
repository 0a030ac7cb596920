"""Turn absolute paths into paths within the repository."""

import os
import re

INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
SOURCE_FOLDERS = ("", "src")


def in_repository(file: str, root: str | None) -> str | None:
    """Return the path from the root, or None outside it. An installed copy of the project stands for its source."""
    if root is None or not os.path.isabs(file):
        return None
    file = os.path.normpath(file)
    if installed := INSTALLED.match(file):
        copies = (os.path.join(folder, file[installed.end() :]) for folder in SOURCE_FOLDERS)
        return next((copy for copy in copies if os.path.isfile(os.path.join(root, copy))), None)
    for resolve in os.path.normpath, os.path.realpath:
        folder = os.path.join(resolve(root), "")
        if "\0" not in file and resolve(file).startswith(folder):
            return resolve(file).removeprefix(folder)
    return None

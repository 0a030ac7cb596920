"""Changes to the user's source files, held in memory until they are shown or written."""

import difflib
import io
import os
import shutil
import tempfile
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchsan.config.errors import UsageError
from torchsan.findings import Edit
from torchsan.findings.edit import apply_edits


class DoesNotApply(Exception):
    pass


@dataclass(frozen=True)
class Patch:
    before: Mapping[Path, bytes] = field(default_factory=dict)
    after: Mapping[Path, bytes] = field(default_factory=dict)
    """Both by the files' real paths."""

    def with_edits(self, edits: Sequence[Edit]) -> "Patch":
        before, after = dict(self.before), dict(self.after)
        for file in dict.fromkeys(edit.file for edit in edits):
            path = Path(file).resolve()
            try:
                if path not in before:
                    before[path] = after[path] = path.read_bytes()
                after[path] = _edited(after[path], [edit for edit in edits if edit.file == file])
            except (OSError, SyntaxError, ValueError) as error:
                raise DoesNotApply(f"its edit cannot be made in {path.name}: {error}") from error
        return Patch(before, after)

    def save_copies(self, folder: Path) -> dict[str, str]:
        """Write the patched files into a folder. Return each copy's path by its original's."""
        copies = {path: folder / f"{number}.py" for number, path in enumerate(self.after)}
        for path, copy in copies.items():
            copy.write_bytes(self.after[path])
        return {str(path): str(copy) for path, copy in copies.items()}

    def as_diff(self, root: Path) -> bytes:
        """Return a unified diff in the files' own encodings and line endings, with paths from the root."""
        return b"".join(line for path in sorted(self.after) for line in self._diff_of(path, root))

    def _diff_of(self, path: Path, root: Path) -> Iterator[bytes]:
        name = os.fsencode(path.relative_to(root))
        old, new = (io.BytesIO(side[path]).readlines() for side in (self.before, self.after))
        yield b"diff --git a/%s b/%s\n" % (name, name)
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"

    def write(self) -> None:
        """Replace each file at once. Change none if any has changed since it was read, or cannot be written."""
        try:
            for path, content in self.before.items():
                if path.read_bytes() != content or not os.access(path, os.W_OK):
                    reason = "has changed meanwhile" if os.access(path, os.W_OK) else "is read-only"
                    raise UsageError(f"{path} {reason}, so no file is written; the patch is on stdout")
            for path, content in self.after.items():
                with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as draft:
                    draft.write(content)
                shutil.copymode(path, draft.name)
                os.replace(draft.name, path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}; the patch is on stdout") from error


def _edited(content: bytes, edits: Sequence[Edit]) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    text = content.decode(encoding)
    lines = io.StringIO(text, newline=None).read().split("\n")
    if any("\n".join(lines[edit.line - 1 : edit.end_line]) != edit.source for edit in edits):
        raise ValueError("the file has changed since it ran")
    return apply_edits(text, edits).encode(encoding)

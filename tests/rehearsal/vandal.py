"""Random operations on the files under the working directory, from several processes at once. Needs no torch.

Arguments: a seed, the number of operations for each process, and "apart" to give each a folder of its own and to use
only Python's file functions.
"""

import contextlib
import json
import mmap
import os
import random
import shutil
import subprocess
import sys

NAMES = ["a", "b", "c d"]
PROCESSES = 3
held = []


def plant(top, rng):
    """The tree that is there before."""
    for folder in [os.path.join(top, str(number)) for number in range(PROCESSES)]:
        files = []
        for _ in range(14):
            path = os.path.join(folder, *rng.choices(NAMES, k=rng.choice([1, 2, 2, 3, 3])))
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if (kind := rng.random()) < 0.12:
                    os.symlink(rng.choice(NAMES), path)
                elif kind < 0.24 and files:
                    os.link(rng.choice(files), path)
                elif kind < 0.32:
                    os.mkdir(path)
                elif not os.path.lexists(path):
                    write(path, "xb", rng)
                    os.chmod(path, rng.choice([0o644, 0o600, 0o755, 0o444]))
                    files.append(path)


def write(path, mode, rng):
    with open(path, mode) as file:
        file.write(rng.randbytes(rng.choice([0, 5, 5, 9000])))


def write_mapped(path, rng):
    with open(path, "r+b") as file, contextlib.suppress(ValueError):
        held.append(mmap.mmap(file.fileno(), 0))
        held[-1][:1] = rng.randbytes(1)


def write_later(path, rng):
    held.append(open(path, rng.choice(["wb", "ab"]), buffering=0))  # noqa: SIM115
    for file in held[-4:]:
        with contextlib.suppress(ValueError):
            file.write(b"!")


def write_from_folder(path):
    folder = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.close(os.open(os.path.basename(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=folder))
    finally:
        os.close(folder)


def operate(rng, folders, with_programs):
    def path():
        return os.path.join(rng.choice(folders), *rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 3])))

    def shell(line):
        subprocess.run(["sh", "-c", line, "sh", path(), path()], stderr=subprocess.DEVNULL)

    operations = [
        lambda: write(path(), rng.choice(["wb", "ab", "r+b", "w+b", "xb"]), rng),
        lambda: write(path(), "wb", rng),
        lambda: write_mapped(path(), rng),
        lambda: write_later(path(), rng),
        lambda: write_from_folder(path()),
        lambda: os.truncate(path(), 2),
        lambda: os.remove(path()),
        lambda: os.rmdir(path()),
        lambda: os.makedirs(path()),
        lambda: os.replace(path(), path()),
        lambda: os.replace(path(), path()),
        lambda: os.link(path(), path(), follow_symlinks=False),
        lambda: os.symlink(rng.choice(NAMES), path()),
        lambda: os.chmod(path(), rng.choice([0o700, 0o755, 0o500])),
        lambda: os.utime(path(), (1, rng.randrange(1000))),
        lambda: shutil.copy2(path(), path()),
        lambda: rng.random() < 0.3 and shutil.rmtree(path()),
    ]
    if with_programs:
        lines = ['echo x > "$1"', 'echo x >> "$1"', 'rm -r "$1"', 'mv "$1" "$2"', 'cp -r "$1" "$2"', 'touch "$1"']
        operations.append(lambda: shell(rng.choice(lines)))
    with contextlib.suppress(OSError):
        rng.choice(operations)()


def main(seed, count, how=""):
    with contextlib.suppress(OSError):  # As the first batch does.
        os.rmdir(os.path.join(json.loads(os.environ["TORCHSAN_OPTIONS"])["run_dir"], "events", "training"))
    for number in range(PROCESSES):
        if os.fork() == 0:
            rng = random.Random(f"{seed} {number}")
            folders = [str(number)] if how == "apart" else ["0", "0", "1"]
            for _ in range(int(count)):
                operate(rng, folders, with_programs=how != "apart")
                os.write(1, b".")
            os._exit(0)
    for _ in range(PROCESSES):
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])

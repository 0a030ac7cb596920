"""Amounts of memory, written as CUDA's errors write them."""


def in_units(size: int) -> str:
    for unit, power in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size} bytes"

"""Real text that needs no download: the reference that Python's `help()` shows."""

from pydoc_data.topics import topics

import numpy as np


def passages(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out passages of `length` ASCII codes, one a row."""
    # Topics repeat paragraphs and phrases, which would leak training text into the held-out part.
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs)).encode("ascii", "replace")
    pieces = dict.fromkeys(text[end - length : end] for end in range(length, len(text), length))
    rows = np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, length).astype(np.int32)
    held_out = np.arange(len(rows)) % 16 == 0
    return rows[~held_out], rows[held_out]

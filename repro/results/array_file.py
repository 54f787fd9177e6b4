"""Reads the long array of a snapshot part by part, so that judging needs little memory however large the model is."""

import io
import math
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

Recorded = NDArray[np.float32]
ReadValues = Callable[[], Recorded]
"""Reads recorded values from their file each time that it is called."""

_OPEN_FILES = 128
"""A compressed file can only be read forwards, so those that were used last are kept open where they stand."""
_SMALL_BYTES = 1 << 20
"""An array of up to this size is kept unpacked, since each step back in its file would unpack it from the start."""
_CHUNK_BYTES = 1 << 24


class ArrayFile:
    """The flat array `values` of an .npz file. `size` is its number of elements."""

    def __init__(self, path: Path) -> None:
        """Read through the array once, and raise ValueError or one of zipfile's errors if it is damaged."""
        self._path = path
        file = self._opened()
        np.lib.format.read_magic(file)
        shape, _, self._dtype = np.lib.format.read_array_header_1_0(file)
        self._start, self.size = file.tell(), math.prod(shape)
        length = sum(map(len, iter(partial(file.read, _CHUNK_BYTES), b"")))  # At the end, zipfile checks the CRC.
        if len(shape) != 1 or self._dtype.kind != "f" or length != self.size * self._dtype.itemsize:
            raise ValueError("not a flat array of floats")

    def part(self, first: int, count: int) -> ReadValues:
        """Return a function that reads `count` elements from the index `first`."""
        return partial(self._read, first, count)

    def _read(self, first: int, count: int) -> Recorded:
        file = self._opened()
        file.seek(self._start + first * self._dtype.itemsize)
        return np.frombuffer(file.read(count * self._dtype.itemsize), self._dtype).astype(np.float32)

    @lru_cache(_OPEN_FILES)  # noqa: B019
    def _opened(self) -> IO[bytes]:
        with zipfile.ZipFile(self._path) as archive:  # The member stays open until it is dropped from the cache.
            member = archive.getinfo("values.npy")
            return io.BytesIO(archive.read(member)) if member.file_size <= _SMALL_BYTES else archive.open(member)

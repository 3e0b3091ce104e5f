"""Saves arrays in the current folder, in each of the ways that NumPy has."""

from pathlib import Path

import numpy as np

x = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
np.savez("plain.npz", x=x, at=np.int64(1))
np.savez_compressed("compressed_doubles.npz", at=np.int32(1), x=x.astype(np.float64))
np.savez("unnamed_fortran_big_endian.npz", np.asfortranarray(x).astype(">f4"), np.array(1, ">i8"))
np.savez("objects.npz", x=np.array(["a", None], object))
np.save("text.npy", ["naïve 😀", "", "Ā"])
np.save("bytes.npy", [b"ab", b"c"])
np.save("flags.npy", [True, False])
np.save("large.npy", [1, 300])
Path("cut.npz").write_bytes(Path("plain.npz").read_bytes()[:200])

"""Prints how many bytes a second BLAS reads in a product of a vector and a matrix that no cache could hold."""

import timeit

import numpy as np

matrix, vector = np.ones((1 << 16, 1 << 12), np.float32), np.ones(1 << 12, np.float32)
print(matrix.nbytes / min(timeit.repeat(lambda: matrix @ vector, number=1, repeat=10)))

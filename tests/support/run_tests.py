"""`python -m unittest -v`, but in CI a skip fails the run, unless its reason starts with NEEDS_GPU."""

import os
import sys
import unittest

NEEDS_GPU = "it needs a GPU"

if __name__ == "__main__":
    result = unittest.main(module=None, verbosity=2, exit=False).result
    refused = [f"{test}: {why}" for test, why in result.skipped if not why.startswith(NEEDS_GPU)]
    if refused and os.environ.get("CI"):
        sys.exit("CI allows no skip:\n" + "\n".join(refused))
    sys.exit(not (result.wasSuccessful() and result.testsRun))

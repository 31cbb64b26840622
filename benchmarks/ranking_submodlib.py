"""submodlib's lazy greedy, in an environment of its own: it has no build for Python 3.13 or later.

This is its C++ class. The Python one rescales the features, which is another objective.
"""

import json
import sys
import time

import numpy as np
from submodlib_cpp import FeatureBased

offsets, latents, values, width, picks = np.load(sys.argv[1]).values()
spans = map(slice, offsets, offsets[1:])
rows = [list(zip(latents[span].tolist(), values[span].tolist(), strict=True)) for span in spans]
function = FeatureBased(len(rows), FeatureBased.logarithmic, rows, int(width), [1] * int(width))
options = (False, False, 0.1, False, False, [], False)  # its defaults, without the progress bar
started = time.process_time()
order = [row for row, _ in function.maximize("LazyGreedy", int(picks), *options)]
json.dump([order, time.process_time() - started], sys.stdout)

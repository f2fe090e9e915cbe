"""The type of the arrays that models read and give."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

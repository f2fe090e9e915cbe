"""The type of the arrays that models take as input and return as output."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

"""Optical Recognition of Handwritten Digits: 1,797 images of 8x8 pixels.

By E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, under CC BY 4.0. The file is the
unchanged copy that scikit-learn carries.
"""

from pathlib import Path

import numpy as np

from runner.data.images.arrays import ImageArrays, Split


class Digits(ImageArrays):
    """Every fifth image is for validation, whatever the seed."""

    def __init__(self, split: Split) -> None:
        rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.uint8)
        rows = rows[(np.arange(len(rows)) % 5 == 0) == (split == "val")]
        super().__init__(rows[:, :64].reshape(-1, 1, 8, 8), rows[:, 64], list("0123456789"), white=16)

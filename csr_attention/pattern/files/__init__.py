"""Reads and writes pattern files."""

import os

import numpy as np
import torch
from torch import Tensor


def load(path: str | os.PathLike[str]) -> tuple[Tensor, Tensor]:
    with np.load(path) as archive:
        return torch.from_numpy(archive["offset"]), torch.from_numpy(archive["columns"])

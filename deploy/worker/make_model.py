"""Writes the example worker's model: a perceptron, with an input and the output that it must give.

python make_model.py FOLDER
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from worker import LAYERS, MODEL, infer

WIDTH = 1024


def main() -> None:
    random = np.random.default_rng()
    weights = {name: random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for name in LAYERS}
    weights["input"] = random.normal(size=(8, WIDTH))
    weights["output"] = infer(weights, weights["input"])
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MODEL).write_bytes(save({k: v.astype(np.float32) for k, v in weights.items()}))


if __name__ == "__main__":
    main()

"""A spoken sentence, for models that hear.

Piper spoke it with its voice `ljspeech`, which was trained on the LJ Speech recordings (public domain).
"""

import wave
from pathlib import Path

import numpy as np

from ..runtime.ggml import Floats

WORDS = "The town built a wall along the river, and the spring floods have not reached the market since."
SAMPLES_A_SECOND = 16_000


def speech() -> Floats:
    with wave.open(str(Path(__file__).with_suffix(".wav"))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return samples.astype(np.float32) / np.float32(2**15)

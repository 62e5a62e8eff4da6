"""Generated clips and pictures."""

import io
from functools import cache

import numpy as np
import soundfile
from PIL import Image


def tone(hertz=440, rate=16_000, seconds=0.25):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def clip(samples, rate=16_000, format="WAV", subtype="FLOAT"):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, format=format, subtype=subtype)
    return out.getvalue()


def pixels(seed=0, shape=(20, 30, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def picture(image, format="PNG", **options):
    out = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(out, format, **options)
    return out.getvalue()


@cache
def whisper():
    from transformers import AutoFeatureExtractor

    return AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")


@cache
def vit():
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained("google/vit-base-patch16-224")

"""Seeded phantoms whose truth is known, for tests, demos and benchmarks."""

from shapeloss.synthetic.echo import EchoFrame, echo_frame
from shapeloss.synthetic.heart import heart_labels
from shapeloss.synthetic.kidney import KIDNEY_MODES, KidneyShape, kidney_shape
from shapeloss.synthetic.oct import OCTVolume, oct_volume
from shapeloss.synthetic.ultrasound import ultrasound_image

__all__ = [
    "KIDNEY_MODES",
    "EchoFrame",
    "KidneyShape",
    "OCTVolume",
    "echo_frame",
    "heart_labels",
    "kidney_shape",
    "oct_volume",
    "ultrasound_image",
]

"""Each task's arms. Their options were chosen on validation patients."""

_OURS = ["dice-ce", "shape", "one-head", "two-heads", "paper"]
_PEERS = ["more-ce", "boundary,weight=0.3", "hausdorff,weight=0.03"]
_AMPLIFIED = ["ce", "amplified-ce", "mse", "amplified-mse"]

ARMS = {
    "echo-10": [*_OURS, *_PEERS],
    "echo-400": _OURS,
    "hippocampus-8": [*_OURS, *_PEERS],
    "mri-kidney-20": [*_OURS, *_PEERS],
    "kidney-10": _OURS,
    "echo-10-large": _OURS,
    "oct": _AMPLIFIED,
    "oct-lesions": _AMPLIFIED,
}

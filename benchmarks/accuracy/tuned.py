"""Each task's arms. Their options are the best of those in the validation records."""

_PLAIN = ["dice-ce", "shape"]
_PAPER = "paper,pose=0.005,modes=0.005"
_PEERS = ["more-ce", "boundary,weight=0.3", "hausdorff,weight=0.03"]

ARMS = {
    "echo-10": [*_PLAIN, *_PEERS, "two-heads", _PAPER],
    "echo-400": [*_PLAIN, _PAPER],
    "hippocampus-8": [*_PLAIN, *_PEERS],
    "mri-kidney-20": [*_PLAIN, *_PEERS],
    "kidney-10": [*_PLAIN, _PAPER],
    "echo-10-large": ["dice-ce", _PAPER],
    "oct": ["ce", "amplified-ce", "mse", "amplified-mse"],
}

"""Each task's arms, and their options: the best of those tried on the validation patients.

The library's own arms run with its defaults, and the amplified losses also with a chosen peak. The
validation records hold the trials.
"""

_OURS = ["dice-ce", "shape", "one-head", "two-heads", "paper"]
_DENSE_PEERS = ["more-ce", "boundary,weight=0.3", "hausdorff,weight=0.03"]
_AMPLIFIED = ["amplified-ce,peak=2", "amplified-mse,peak=2,amplified_weight=1"]
_BOUNDS = ["partial-loss", "shape-loss", "dense"]
_PEERS = ["self-training", "size-prior", "size-then-self-training", "trained-on-walker"]
_ON_COMPLETIONS = ["trained-on-complete", "trained-on-complete-with-walker"]
_COMPLETING = ["walker", "complete", "complete-with-walker"]
_SCALING = ["shape-loss,masks=12", *(f"dense,count={n}" for n in (10, 25, 50))]

DEFAULT_ARMS = {
    "echo-10": [*_OURS, *_DENSE_PEERS],
    "echo-10-residual": ["dice-ce"],
    "echo-400": _OURS,
    "hippocampus-8": [*_OURS, *_DENSE_PEERS],
    "hippocampus-8-residual": ["dice-ce"],
    "oct-lesions": ["ce", "mse", "dice-ce", "amplified-ce", "amplified-mse", *_AMPLIFIED],
    "echo-clicks": [*_BOUNDS, *_PEERS, *_SCALING, *_COMPLETING],
    "echo-other-phase": ["partial-loss", "shape-loss"],
    "cine-scribbles": [*_BOUNDS, "self-training", "size-prior"],
    "hippocampus-central": [*_BOUNDS, *_PEERS, "trained-on-complete", *_COMPLETING],
    "hippocampus-random": [*_BOUNDS, "self-training"],
    "kidney-central": [*_BOUNDS, *_PEERS, *_ON_COMPLETIONS, *_COMPLETING],
    "kidney-random": [*_BOUNDS, "self-training"],
    "kidney-three": [*_COMPLETING, "interpolation"],
    "kidney-extremes": _COMPLETING,
    "ct-kidney-three": ["interpolation", "complete"],
}

TUNED: dict[str, dict[str, dict[str, float]]] = {
    "echo-clicks": {
        "partial-loss": {"dice": 1},
        "size-prior": {"weight": 1, "adjust": 0.6, "dice": 1},
        "walker": {"beta": 1500},
    },
    "echo-other-phase": {"partial-loss": {"dice": 1}},
    "cine-scribbles": {
        "partial-loss": {"dice": 1},
        "size-prior": {"weight": 0.1, "adjust": 0.3, "dice": 1},
    },
    "hippocampus-central": {
        "self-training": {"sure": 0.995},
        "size-prior": {"weight": 0.1},
        "walker": {"beta": 1000},
    },
    "kidney-central": {
        "self-training": {"sure": 0.9},
        "size-prior": {"weight": 0.3},
        "trained-on-walker": {"sure": 0.7},
        "walker": {"beta": 2000},
    },
    "kidney-three": {"walker": {"beta": 500}, "interpolation": {"taper": 0.8}},
    "kidney-extremes": {"walker": {"beta": 1000, "core": 0.8}},
    "ct-kidney-three": {"interpolation": {"taper": 0.8}},
}

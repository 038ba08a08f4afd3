"""Each task's arms. Their options are the best of those in the validation records."""

from benchmarks.accuracy.tasks import SETUPS

ARMS = {name: ["dice-ce", "shape"] for name in SETUPS} | {"oct": ["ce", "amplified-ce"]}

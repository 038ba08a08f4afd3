"""Joint models, `refine` and `score` on real label files."""

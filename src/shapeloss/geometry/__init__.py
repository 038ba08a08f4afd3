"""Distances, poses, resampling and weight maps, in physical units."""

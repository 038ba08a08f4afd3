"""The whole anatomy from a few labelled voxels."""

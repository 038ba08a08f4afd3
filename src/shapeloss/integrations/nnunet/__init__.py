"""Trainers for nnU-Net v2. Only `trainer`, `dice` and `padding` import nnU-Net."""

"""Whole masks for partial labels, guessed anew in every training step."""

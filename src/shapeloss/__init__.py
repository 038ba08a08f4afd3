"""Segmentation losses that know about anatomy."""

"""Masks and images from files, in one orientation whatever the format. Needs the extra `[io]`."""

from shapeloss.io.files import list_masks, read_image, read_mask
from shapeloss.io.organs import MaskFolder, Organ, read_organ

__all__ = ["MaskFolder", "Organ", "list_masks", "read_image", "read_mask", "read_organ"]

"""Masks and images in files, in one orientation whatever the format. Needs the extra `[io]`."""

from shapeloss.io.cases import list_masks
from shapeloss.io.files import read_image, read_mask, write_mask
from shapeloss.io.organs import MaskFolder

__all__ = ["MaskFolder", "list_masks", "read_image", "read_mask", "write_mask"]

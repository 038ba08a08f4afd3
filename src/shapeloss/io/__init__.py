"""Masks and images from files, in one orientation whatever the format. Needs the extra `[io]`."""

from shapeloss.io.files import list_masks, read_image, read_mask

__all__ = ["list_masks", "read_image", "read_mask"]

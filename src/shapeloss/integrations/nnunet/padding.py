"""Keeping the place of the padding around a scan, which nnU-Net turns into background."""

from typing import Any

import torch
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTansform

from shapeloss.integrations.nnunet.labels import PADDING


class KeepPadding(ComposeTransforms):
    """Runs nnU-Net's transforms, and appends a channel that marks the padding to the target."""

    def apply(self, data_dict: dict[str, Any], **params: Any) -> dict[str, Any]:
        """Transform one sample."""
        padding = None
        for transform in self.transforms:
            if isinstance(transform, RemoveLabelTansform) and transform.label_value == PADDING:
                padding = data_dict["segmentation"][:1] == PADDING
            data_dict = transform(**data_dict)
        target = data_dict["segmentation"]
        if padding is not None and isinstance(target, list):
            target[0] = torch.cat([target[0], padding])
        elif padding is not None:
            data_dict["segmentation"] = torch.cat([target, padding])
        return data_dict

"""The losses, one to a file. The private modules hold what they share.

`SegmentationLoss` (`_term`) reads a call's input into a `Batch` (`_batch`, `_target`), which takes
the sums over the voxels in one pass. The shape features need more: `_organs` says which labels a
model describes, `_views` finds those in the target, and `_encoder` computes their features.
"""

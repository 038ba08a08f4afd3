"""What `refine` did to one case."""

from dataclasses import dataclass

from shapeloss._utils.words import Remark, plural


@dataclass(frozen=True)
class RefineReport:
    """What `ShapeModel.refine` did to one case. As text, it is one line.

    Attributes:
        organs: How many organs it found.
        added: The voxels that each label gained. Labels that gained none are not listed.
        removed: The voxels that each label lost.
        notes: What it mended, what it left alone, and why. Each is text with a `code`:
            `removed_piece`, `closed_gap`, `filled_hole`; `kept_piece`, `kept_hole`, `kept_opening`,
            `missing`, `no_match`, `organ_count`; or, if the case was left alone, `empty`,
            `specks`, `nan`, `poor_model` or `no_strength`.

    Examples:
        >>> print(RefineReport(2, {1: 40}, {1: 310}, ("removed 1 stray piece",)))
        2 organs; label 1 +40 -310 voxels; removed 1 stray piece
    """

    organs: int
    added: dict[int, int]
    removed: dict[int, int]
    notes: tuple[Remark, ...]

    @property
    def changed(self) -> bool:
        """Whether any voxel changed its label."""
        return bool(self.added or self.removed)

    def __str__(self) -> str:
        changes = [
            f"label {label} +{self.added.get(label, 0)} -{self.removed.get(label, 0)} voxels"
            for label in sorted(self.added | self.removed)
        ]
        return "; ".join([plural(self.organs, "organ"), *(changes or ["unchanged"]), *self.notes])

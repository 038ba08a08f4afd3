"""What was tuned, on validation patients. `benchmarks.anatomy.rules` turns each rule off."""

from dataclasses import dataclass

from shapeloss.matching.settings import Matching


@dataclass(frozen=True)
class Refining:
    """The rules of `refine`. A voxel's margin is the lead of its best logit over the next.

    Attributes:
        matching: For the plausible shape.
        growth: Its surface moves out by this many radii, since an average of distance maps is
            thinner than its organs.
        weak: Under this share of its label's usual margin, a voxel is weak.
        gain: How much the match counts against a margin that falls short of the usual one.
        least_doubt: The outline moves if this share of the low margins lies on a long slope to 0.
            In 3D, where more voxels lie just beside the surface, it takes twice the share.
        fall: There, a neighbour's margin is under this share of the voxel's,
        rise: and the voxel's is under this share of one within two voxels.
        unevenness: The outline stays if the margins along it are spread more than this many times
            as widely, or as narrowly, as those of a smooth field.
        least_blur: It also stays unless a tenth of it is less sharp than usual by this share, since
            a correct edge varies somewhat too.
        leak: Without such doubt, a weak part of the organ still moves if it lies mostly this far
            from where the match has its label, in truncations.
        speck: Pieces and holes up to this share of their structure are mended unasked. If they were
            right after all, that costs under one point of Dice.
        widest_gap: That is closed between two pieces, in radii; in a ring, twice this.
        rare_hole: A hole that the network is sure of is filled only if it is this many standard
            deviations rare: none in 25 masks. A kidney's sinus is a true hole in 3% of them.
        spares_neighbours: Whether a piece stays if it touches a label outside the model.
        spares_border: Whether a sure piece stays if it meets the image's border.
    """

    matching: Matching = Matching(noise=0.009, alignments=8, coarse=False)
    growth: float = 0.03
    weak: float = 0.5
    gain: float = 6.0
    least_doubt: float = 0.03
    fall: float = 0.3
    rise: float = 0.4
    unevenness: float = 1.5
    least_blur: float = 0.25
    leak: float = 0.5
    speck: float = 0.015
    widest_gap: float = 0.3
    rare_hole: float = 2.8
    spares_neighbours: bool = True
    spares_border: bool = True

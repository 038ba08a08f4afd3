"""Every tuned number of `complete`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """Lengths are in radii of the typical organ.

    Attributes:
        model_error: The standard deviation of the model's error on masks that it has not seen.
        error_length: The distance over which that error is correlated.
        label_noise: The variance of a drawn outline, as a share of the model's.
        cell: Points of an outline closer than this repeat each other, so one is kept.
        marks_error: How far the centre of the marks lies from the organ's.
        slice_error: How far a slice that was aimed at the organ's middle misses it.
        rare: The prior probability that an image is framed unlike those of the fit, and that the
            organ lies along other axes.
        convincing: Other axes win only if they cut the free energy to this share, since an odd
            organ fits some odd pose by chance.
        envelope: A shape is plausible within this many standard deviations of the mean's surface.
        longest_mark: A mark that is this many times the longest organ is in the wrong units.
        least_overlap: Shapes with less of their volume in common are a rough guess.
        negligible: A probability under this, or this close to 1, is certain.
        logit_weight: What certain logits count in one cell, as a share of a label.
        shape_floor: The least probability that the shape gives a class, against logits.
        logit_floor: The same for the logits. It is higher, so that a far blob loses.
        starts: Fits that start apart, for each hypothesis along the usual axes.
        steps: Gauss-Newton steps that all hypotheses take, and that the best then take again.
        kept: The number of those best hypotheses.
        draws: Pairs of shapes that are drawn from the posterior.
        most_points: Observations of one organ. It bounds the time of a fit.
        most_cells: Of the grid on which the drawn shapes are averaged.
    """

    model_error: float = 0.05
    error_length: float = 0.4
    label_noise: float = 0.05
    cell: float = 0.2
    marks_error: float = 0.5
    slice_error: float = 0.1
    rare: float = 0.01
    convincing: float = 0.7
    envelope: float = 2.0
    longest_mark: float = 1.5
    least_overlap: float = 0.6
    negligible: float = 0.01
    logit_weight: float = 0.1
    shape_floor: float = 1e-4
    logit_floor: float = 1e-3
    starts: int = 4
    steps: int = 5
    kept: int = 16
    draws: int = 16
    most_points: int = 700
    most_cells: int = 40_000

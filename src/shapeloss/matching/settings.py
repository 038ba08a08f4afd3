"""What was tuned, on validation patients. Lengths are in radii of the typical organ."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matching:
    """How hard to look for a prediction's match.

    Attributes:
        noise: The error of a predicted surface. More holds the match nearer the mean.
        alignments: The solver's.
        agreement: A match has failed under this share of the Dice at which the model rebuilds its
            own masks.
        coarse: Whether to work on every second cell of the model's grid.
    """

    noise: float = 0.012
    alignments: int = 4
    agreement: float = 0.75
    coarse: bool = True


@dataclass(frozen=True)
class Teaching:
    """How `PartialLabelLoss` makes its masks.

    Attributes:
        matching: For the first step.
        least_visible: A match counts if this share of it is in view,
        least_predicted: and if each structure is labelled, or predicted on this share of its match.
        memory: The running means remember about this many samples: few enough to follow a
            learning network.
        usual_bias: Where organs differ by far more than this, so do two groups of patients. A shift
            of the mean is then more likely to be true than a bias, and little of it is removed.
        spread_power: Taught by its own matches, a network drifts towards the mean shape. So their
            spread is restored, by this power.
        most_growth: Averaged distance maps are thinner than real organs, which cost hippocampi an
            eighth of their volume. The surface grows by up to this to make up for it.
        network_error: How far the network's surface is thought to err. A third of this gives better
            masks and worse networks, which learn slowly from a timid correction.
        margin: A lone click pulls until it lies about this far inside its structure, since it is
            more likely in the middle than at the edge.
        outline_margin: The same for a drawn outline.
        independent_cells: Labels near the surface repeat each other: however many cells they fill,
            they count as this many.
        anchor_steps: The solver's steps towards the labels.
        edge: The mask's log-odds change by 1 over this length.
        own_weight: This share of the network's own log-odds is added, so that it keeps the image's
            edges where the modes miss them.
        surest: Those are capped at this first, so that no blob outvotes the shape.
        crowded: If this share of the samples has labels on a further organ, any may show one.
    """

    matching: Matching = Matching()
    least_visible: float = 0.9
    least_predicted: float = 0.25
    memory: int = 100
    usual_bias: float = 0.15
    spread_power: float = 0.5
    most_growth: float = 0.03
    network_error: float = 0.12
    margin: float = 0.1
    outline_margin: float = 0.03
    independent_cells: int = 8
    anchor_steps: int = 3
    edge: float = 0.025
    own_weight: float = 0.8
    surest: float = 5.0
    crowded: float = 0.05

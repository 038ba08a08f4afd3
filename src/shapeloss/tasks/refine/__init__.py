"""`ShapeModel.refine`: correct what a network doubts, and what breaks the known topology."""

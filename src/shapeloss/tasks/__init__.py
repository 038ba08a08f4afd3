"""What a `ShapeModel` does for a whole label map: refine, score and complete it."""

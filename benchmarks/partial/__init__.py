"""Training on partial labels, and completing them: the shape model against its peers."""

"""The shape model, its spatial transformer and its file format."""

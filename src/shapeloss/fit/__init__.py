"""Offline work: from masks to a shape model."""

"""Telling the organs of an image apart, and measuring each against a model."""

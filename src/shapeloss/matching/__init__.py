"""Fitting a model's pose and modes to evidence."""

"""Adapters for frameworks in which a loss cannot simply be passed in."""

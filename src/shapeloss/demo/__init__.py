"""The demo, and the small network that it shares with the examples."""

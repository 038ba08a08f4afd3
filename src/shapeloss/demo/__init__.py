"""Two demos, and the small network that they share with the examples."""

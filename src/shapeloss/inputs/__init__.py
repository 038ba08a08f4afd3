"""The one place where a tool reads what it is given: labels, scores, and which are the organ."""

"""A fitted model as data: its frame, STN, PCA and statistics, and the file that holds them."""

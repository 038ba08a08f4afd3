"""A trainer for nnU-Net v2. Importing `trainer` imports nnU-Net; nothing else here does."""

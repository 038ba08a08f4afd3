"""Print the folder in which nnU-Net finds the trainers: the value for `nnUNet_extTrainer`."""

from pathlib import Path

print(Path(__file__).parent / "lookup")

"""Does a loss give better segmentations? Run `python -m benchmarks.accuracy --help`."""

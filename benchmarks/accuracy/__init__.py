"""Does a loss give better segmentations, from dense labels or from partial ones?"""

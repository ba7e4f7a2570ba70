"""Models that run several times in a row and get some of their outputs back: decoders and streaming models."""

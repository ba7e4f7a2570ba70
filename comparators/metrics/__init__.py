"""How far apart two outputs are, and how far apart they may be."""

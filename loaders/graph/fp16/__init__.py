"""Conversion from float32 to float16: what does not fit, what therefore stays, and the change itself."""

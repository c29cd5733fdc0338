"""`autotune init`: a first spec, guessed from a kernel's source. `write.py` puts the parts together."""

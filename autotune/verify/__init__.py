"""Whether a config is right: inputs, reference, tolerance, sanitizer and other sizes."""

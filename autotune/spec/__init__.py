"""The spec: its YAML, its expressions, and the space of valid configs."""

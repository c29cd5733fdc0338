"""Tuning a range of sizes: a few configs, and a rule that chooses among them."""

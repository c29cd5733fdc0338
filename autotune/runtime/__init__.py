"""`lookup` and `load`. They import neither Optuna nor click."""

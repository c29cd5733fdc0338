"""The tuning database: its format, and finding, merging and exporting entries."""

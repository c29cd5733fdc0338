"""Entries and trials as files for other programs."""

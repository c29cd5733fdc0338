"""Tuning a program that is not ours to change: capture, apply and trace."""

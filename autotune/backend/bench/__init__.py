"""Checking and timing on a device, written once above a driver's primitives."""

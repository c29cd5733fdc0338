"""Plain values: a device, a plan, a trial, a measurement, and kinds of failure."""

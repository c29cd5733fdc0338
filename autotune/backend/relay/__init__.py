"""Devices on a machine without Python. The agent and its workers stay here, and a relay calls the driver."""

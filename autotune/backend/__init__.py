"""The one way to a device: the connection, its protocol, and the workers behind it."""

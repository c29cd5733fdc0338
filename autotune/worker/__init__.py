"""The processes that touch the driver, and the link to them."""

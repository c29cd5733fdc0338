"""What people read: the terminal, the HTML page and the timeline."""

"""The steps of tuning one spec at one size: trials, the winner, the result."""

"""The steps of tuning one spec at one size: data, trials, vetting, result."""

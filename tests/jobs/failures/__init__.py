"""How a job ends when a rank fails, leaves or is told to stop."""

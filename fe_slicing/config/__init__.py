"""What objects are configured with: keys, modes, datasets, schedules, and records of their arguments."""

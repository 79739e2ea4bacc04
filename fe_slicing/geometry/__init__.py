"""Plans: where the pieces lie, worked out from shapes alone."""

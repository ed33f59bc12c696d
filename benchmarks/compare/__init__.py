"""How often `compare` is wrong, by seeded simulation."""

"""How fast `benchfleet classify` reads logs, beside grep and a bare read of the same files."""

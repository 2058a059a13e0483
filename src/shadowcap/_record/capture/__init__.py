"""The recorder for production: sampled, bounded in memory and disk, and non-blocking."""

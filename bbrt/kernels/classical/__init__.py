"""Trees, support vector machines and lookups."""

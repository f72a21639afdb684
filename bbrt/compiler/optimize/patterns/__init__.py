"""Rules that replace spelled-out forms by whole primitives. Every module here is imported when first needed."""

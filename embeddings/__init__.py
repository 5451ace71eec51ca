"""Process groups, sharded embedding tables, the sharded search index, and time-slot features."""

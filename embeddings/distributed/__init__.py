"""Process groups, collectives and sharded tensors."""

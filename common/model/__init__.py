"""The layer that every stage works on, the sharded model that is made of it, and its losses."""

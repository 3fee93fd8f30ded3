"""The fake-quantized layer, the sharded model that is made of it, and its losses."""

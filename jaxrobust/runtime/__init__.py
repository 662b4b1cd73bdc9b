"""Random keys, sharding, compilation, backend profiles and multi-process coordination."""

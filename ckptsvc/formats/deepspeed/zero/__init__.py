"""Putting the data-parallel ranks' partitions together into parameters, for each ZeRO stage."""

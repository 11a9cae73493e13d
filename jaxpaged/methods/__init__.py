"""Ways to keep or read less of the cache, with a file for each paper."""

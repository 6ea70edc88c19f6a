"""The cache folder: staging, publishing, locks and eviction."""

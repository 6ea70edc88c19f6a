"""Bytes from HTTP, the Hub and buckets. Nothing here knows what the bytes mean."""

"""The shared tier: a bucket through which many machines make one download from the origin."""

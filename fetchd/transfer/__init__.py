"""From a plan to a finished file: scheduling, resuming and revalidating."""

"""From a published entry to tensors on a device."""

"""Leases and journals. Other packages reach them through `ringfence.store.inner`."""

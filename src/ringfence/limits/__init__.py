"""Limits that hold over all workers: what each owner may spend, and how fast a key is used."""

from ringfence.limits.quota import Quota
from ringfence.limits.rate import RateLimit

__all__ = ["Quota", "RateLimit"]

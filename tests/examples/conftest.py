from tests.integrations.servers import redis_url

__all__ = ["redis_url"]

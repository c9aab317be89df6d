"""A service registered during a rebuild is lost: the stale map is stored after the reset."""


class Facade:
    def __init__(self):
        self._services = {}
        self._handler_map = None

    def register_service(self, name, service):
        self._services[name] = service
        self._handler_map = None

    def dispatch(self, method, params):
        if self._handler_map is None:
            self._handler_map = {
                method: handler
                for service in self._services.values()
                for method, handler in service.items()
            }
        return self._handler_map[method](params)


facade = Facade()

"""Services can be registered while others dispatch."""

from ringfence.a2a import A2aLocalFacade

facade = A2aLocalFacade()


def register_service(name, service):
    facade.register_service(name, service)


def dispatch(ctx, method, params):
    return facade.dispatch(ctx, {"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

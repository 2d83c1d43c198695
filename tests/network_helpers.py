from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.networks.spec import plan_network


def spec(desc):
    with raising() as diagnostics:
        return plan_network(Node.of(desc), diagnostics)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())

from vega.config.diagnostics import raising
from vega.config.node import Node
from vega.networks.spec import plan_network


def blueprint(desc):
    with raising() as findings:
        return plan_network(Node.of(desc), findings)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())

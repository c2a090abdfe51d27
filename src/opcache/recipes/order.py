"""Turn an order from a job back into a goal, on this machine."""

from __future__ import annotations

from opcache.adapters import kind_named
from opcache.adapters.protocol import Scope
from opcache.model.errors import Uncacheable
from opcache.model.goal import LOADED, OPS, BuildGoal, Order
from opcache.model.target import Target
from opcache.recipes.recipe import Recipe


def goal_of(order: Order, scope: Scope) -> BuildGoal:
    """Make the job's request again. Raise Uncacheable unless it gets the same key here."""
    targets = [Target(*target) for target in order.targets]
    if order.spec:
        request = kind_named(order.kind).request_for(order.spec, scope.node_folder)
    elif order.entry and order.entry[0] != OPS:
        # A key holds at most one GPU. A request that has device code just needs one to be named.
        gpus = [target.gpu for target in targets if target.gpu][:1] or ["any"]
        goal = next(Recipe.of([order.entry]).goals(scope._replace(gpus=gpus)))
        if goal.skipped:
            raise Uncacheable(goal.skipped)
        request = goal.request
    else:
        raise Uncacheable("the job did not say how to build it")
    if request.key != order.key:
        raise Uncacheable("its sources, packages or variables here are not the job's")
    return BuildGoal(request, targets, LOADED)

"""Tells the code that runs at each step from the code that runs now and then."""

from __future__ import annotations

import re

from lit_stallwatch._source.tree import Tree, cst, last_name

_RUNS_EACH_STEP = re.compile(r"(^|_)(step|batch|backward|forward|update)(_|$)")


class Steps:
    """Tells which code runs in the training steps, starting from one statement that is known to run at each step."""

    def __init__(self, tree: Tree, statement: cst.CSTNode) -> None:
        self._tree, self._statement = tree, statement
        self._function = tree.enclosing(statement, cst.FunctionDef)
        loop = tree.enclosing(statement, cst.For, cst.While)
        self.body = loop or self._function
        calls = self._uses_of(self._function) if self._function and not loop else []
        self._calling_loops = [each for call in calls if (each := tree.enclosing(call, cst.For, cst.While))]

    def reach(self, node: cst.CSTNode) -> bool:
        """Whether the node runs in any step at all."""
        return any(self._step_around(each) for each in self._node_and_callers(node))

    def always_run(self, node: cst.CSTNode) -> bool:
        """Whether the node may run at each step. Only a test such as `step % 100 == 0` shows that it doesn't."""
        if self._runs_seldom(node, self._step_around(node) or self._tree.enclosing(node, cst.FunctionDef)):
            return False
        steps = {each: self._step_around(each) for each in self._node_and_callers(node)}
        return any(step and not self._runs_seldom(each, step) for each, step in steps.items())

    def _node_and_callers(self, node: cst.CSTNode) -> list[cst.CSTNode]:
        """Returns the node, and the places that use the function or property that contains it."""
        function = self._tree.enclosing(node, cst.FunctionDef)
        return [node, *(self._uses_of(function) if function and function is not self._function else ())]

    def _uses_of(self, function: cst.FunctionDef) -> list[cst.CSTNode]:
        name = function.name.value
        attributes = [each for each in self._tree.find(cst.Attribute) if last_name(each) == name]
        return [*self._tree.calls_to(name), *attributes]

    def _step_around(self, node: cst.CSTNode) -> cst.CSTNode | None:
        """Returns the loop or function that contains the node and runs at each step, if there is one."""
        function = self._tree.enclosing(node, cst.FunctionDef)
        if function and function is not self._function and _RUNS_EACH_STEP.search(function.name.value):
            return function
        loops = filter(None, (self.body, *self._calling_loops))
        return next((each for each in loops if self._tree.within(node, each)), None)

    def _runs_seldom(self, node: cst.CSTNode, inside: cst.CSTNode | None) -> bool:
        """Whether the node is under a periodic test, such as `step % 100 == 0`, that lies within `inside`."""
        tree = self._tree
        checks = [each for each in tree.ancestors(node) if isinstance(each, cst.If | cst.IfExp)]
        # An `if` that also contains the step's own statement doesn't make the node any rarer than the step.
        checks = [
            each for each in checks if inside and tree.within(each, inside) and not tree.within(self._statement, each)
        ]
        return any(tree.within(node, each.body) and self._is_periodic(each.test) for each in checks)

    def _is_periodic(self, test: cst.BaseExpression, *, follow: bool = True) -> bool:
        """Whether the test is true only every so many steps. With `follow`, a variable is traced to its values."""
        if isinstance(test, cst.BooleanOperation):  # an `or` usually adds the last step
            return self._is_periodic(test.left, follow=follow) or self._is_periodic(test.right, follow=follow)
        if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
            return _is_remainder(test.expression)
        if isinstance(test, cst.Comparison):
            return _is_remainder(test.left) and isinstance(test.comparisons[0].operator, cst.Equal)
        values = self._tree.values_of(test) if follow and isinstance(test, cst.Name) else []
        return bool(values) and all(self._is_periodic(value, follow=False) for value in values)


def _is_remainder(node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Modulo)

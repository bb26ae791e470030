"""The type checker cannot see into the texts of refusals and conditions, so their uses are checked here."""

import ast
from pathlib import Path
from string import Formatter

from tillerman_core.conditions import Condition
from tillerman_core.refusals import Refusal

NODES = [
    (function, node)
    for path in (Path(__file__).parents[2] / "controller").rglob("*.py")
    for function in ast.walk(ast.parse(path.read_text()))
    if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef)
    for node in ast.walk(function)
]
CALLS = [(function, node) for function, node in NODES if isinstance(node, ast.Call)]


def quoted_by(*texts):
    return {name for text in texts for _, name, _, _ in Formatter().parse(text) if name}


def named_in(node, kind):
    attributes = (part for part in ast.walk(node) if isinstance(part, ast.Attribute))
    return [kind[part.attr] for part in attributes if getattr(part.value, "id", "") == kind.__name__]


def test_each_refusal_is_used_and_is_given_the_facts_that_it_quotes():
    used = set()
    for _, call in CALLS:
        for refusal in named_in(call.func, Refusal):
            is_around = call.func.attr == "around"
            given = {keyword.arg for keyword in call.keywords} | ({"inner"} if is_around else set())
            given |= {"cluster", "primary"} if len(call.args) > is_around else set()
            assert quoted_by(refusal.cause, refusal.way_on) <= given, ast.unparse(call)
            used.add(refusal)
    assert used == set(Refusal)


def test_each_condition_is_given_the_facts_that_it_quotes():
    checked = set()
    for function, call in CALLS:
        if ast.unparse(call.func) == "situation.report":
            # The condition may have been chosen a line earlier.
            choices = [
                node.value
                for node in ast.walk(function)
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == ast.unparse(call.args[0])
            ]
            chosen = (
                call.args[0]
                if not choices
                else max(
                    (choice for choice in choices if choice.lineno < call.lineno), key=lambda choice: choice.lineno
                )
            )
            given = {"cluster", "primary", *["server"] * (len(call.args) > 1), *(word.arg for word in call.keywords)}
            for condition in named_in(chosen, Condition):
                assert quoted_by(condition.message) <= given, ast.unparse(call)
                checked.add(condition)
    assert all(quoted_by(other.message) <= {"server"} for other in set(Condition) - checked)


def test_braces_in_a_fact_stay_text():
    assert str(Refusal.CANCELLED(by="{cluster}")) == "{cluster} cancelled it"

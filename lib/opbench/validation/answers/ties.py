"""Judge results that differ from the reference's only in how a selection broke its ties.

The backend's choice is read from its results, shown to be valid, and put into the reference.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from opbench.statuses import Cause
from opbench.validation.answers import tie_reading
from opbench.validation.answers.selections import Selection, choosing
from opbench.validation.comparison import Comparison, differing, with_expected
from opbench.validation.passes import GRADIENT, Results
from opbench.validation.rule import Fault

Choices = list[Tensor]

_MOST_READ = 8  # selections; a reference with more loops over its rows
_SHUFFLES, _MOST_SHUFFLED = 16, 1 << 16  # runs, and the elements in each
_SMALL_TIE = 4  # the shuffles show all that a tie of this many elements can change
_HIDDEN = "the results do not show how it broke ties, so what depends on them is not judged"


class Ties:
    def __init__(self, comparison: Comparison, left_out: dict[str, Cause]) -> None:
        self._comparison, self._oracle, self._left_out = comparison, comparison.oracle, left_out
        self._last: tuple[Choices, Comparison] | None = None

    @cached_property
    def _unsteered(self) -> list[Selection]:
        return self._selections([])

    @property
    def exist(self) -> bool:
        return any(each.largest_tie > 1 or not each.is_sorted for each in self._unsteered)

    def margin(self, results: Results, shown: Results) -> float:
        """Judge `results`. `shown` holds them and all else that the same call gave."""
        try:
            return self._steered(self._read(shown, validate=True)).margin(results)
        except Fault as error:
            fault = error
        for rule in (Selection.lowest_first, Selection.highest_first, _in_order_of_index):
            with contextlib.suppress(Fault):
                return self._steered(self._by_rule(rule)).margin(shown)
        if all(self._can_read(other, shown) for other in self._other_answers(2)):
            raise fault
        margin = self._comparison.margin(with_expected(results, self._oracle.usual, self._open_elements))
        self._left_out[_HIDDEN] = Cause.NOT_APPLICABLE
        return margin

    def _reference(self, choices: Choices) -> Callable[..., object]:
        return choosing(self._oracle.reference, lambda at, _: choices[at] if at < len(choices) else None)

    def _steered(self, choices: Choices) -> Comparison:
        known = self._last
        if not (known and len(known[0]) == len(choices) and all(map(torch.equal, known[0], choices))):
            known = self._last = choices, self._comparison.against(self._reference(choices))
        return known[1]

    def _selections(self, choices: Choices) -> list[Selection]:
        """The reference's selections, when the first ones take these choices."""

        def watch(exact: bool) -> list[Selection]:
            seen: list[Selection] = []

            def choose(at: int, selection: Selection) -> Tensor | None:
                seen.append(selection)
                return choices[at] if at < len(choices) else None

            self._oracle.run(choosing(self._oracle.reference, choose), exact=exact, gradients=False)
            return seen

        usual = watch(exact=False)
        return [a.with_rounding(b) for a, b in zip(watch(exact=True), usual, strict=False)] if usual else []

    def _in_turn(self, choose: Callable[[Selection, Choices], Tensor]) -> Choices:
        """A choice for each selection, given those before it: they may change its operand."""
        choices: Choices = []
        selections = self._unsteered
        while len(choices) < len(selections):
            choices.append(choose(selections[len(choices)], choices))
            if len(choices) < len(selections) <= _MOST_READ:
                selections = self._selections(choices)
        return choices

    def _by_rule(self, rule: Callable[[Selection], Tensor]) -> Choices:
        return self._in_turn(lambda selection, _: rule(selection))

    def _read(self, shown: Results, *, validate: bool) -> Choices:
        gradients = any(name.startswith(GRADIENT) for name in shown)

        def read(selection: Selection, earlier: Choices) -> Tensor:
            def run(choice: Tensor, gradients: bool = False) -> Results:
                return self._oracle.run(self._reference([*earlier, choice]), gradients=gradients)

            if len(self._unsteered) > _MOST_READ:
                return selection.lowest_first()
            if found := tie_reading.from_indices(selection, run, shown):
                name, choice = found
                if validate and (objection := selection.objection(choice)):
                    tensors = {"actual": shown[name], "expected": self._oracle.exact[name]}
                    raise Fault("mismatch", f"{name} has {objection}", tensors=tensors, subject=name)
                return choice
            if selection.largest_tie > 1 or not selection.is_sorted:
                guess = tie_reading.from_effects(selection, lambda choice: run(choice, gradients), shown)
                if guess is not None and not (validate and selection.objection(guess)):
                    return guess
            return selection.lowest_first()

        return self._in_turn(read)

    def _other_answers(self, shuffles: int) -> Iterator[Results]:
        """The oracle's results with every tie reversed, and then with ties broken at random."""
        chance = torch.Generator().manual_seed(0)
        yield self._oracle.run(self._reference(self._by_rule(_last_of_each_tie)), exact=True)
        for _ in range(shuffles):
            yield self._oracle.run(
                self._reference(self._by_rule(lambda each: each.shuffled(chance))), exact=True
            )

    def _can_read(self, answer: Results, shown: Results) -> bool:
        """Whether reading works on the reference itself. Only then does a failed reading prove a fault."""
        given = {name: value for name, value in answer.items() if name in shown}
        again = self._oracle.run(self._reference(self._read(given, validate=False)), exact=True)
        return bool(given and again) and not differing(given, again, self._oracle.usual)

    @cached_property
    def _open_elements(self) -> dict[str, Tensor]:
        """By result, the rows that ties may change. All of it where a few shuffles could miss one."""
        selections = self._unsteered
        is_cheap = sum(each.order.numel() for each in selections) <= _MOST_SHUFFLED
        is_small = all(each.largest_tie <= _SMALL_TIE for each in selections)
        found: dict[str, Tensor] = {}
        for answer in self._other_answers(_SHUFFLES if is_cheap else 1):
            for name, moved in differing(self._oracle.exact, answer, self._oracle.usual).items():
                found[name] = found.get(name, moved) | moved
        for name, moved in found.items():
            rows = moved.any(-1, keepdim=True)
            has_its_rows = any(rows.numel() == len(each.order) for each in selections)
            is_known = is_cheap and (is_small or has_its_rows) and not name.startswith(GRADIENT)
            found[name] = rows if is_known else moved.any()
        return found


def _in_order_of_index(selection: Selection) -> Tensor:
    choice = selection.lowest_first()
    return choice if selection.is_sorted else choice.sort(1).values


def _last_of_each_tie(selection: Selection) -> Tensor:
    places = torch.arange(selection.order.shape[1], device=selection.order.device)
    backwards = (selection.groups * len(places) - places).argsort(1)
    return selection.order.gather(1, backwards).gather(1, selection.ranks)

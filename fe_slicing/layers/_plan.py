"""Dividing a graph into steps that fit in memory, and deciding where the arrays between the steps wait.

A layer that needs all of its input ends a pass. That input is then *kept* whole, in memory or in a file, for the later
steps that read it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fe_slicing.layers._bands import Pass
from fe_slicing.layers._graph import Layer, host_bytes
from fe_slicing.layers._layout import Layout, choose
from fe_slicing.layers._reach import Wrapped
from fe_slicing.layers._tracks import Track, Tracks

_CHEAP_TO_REPEAT = 64  # In multiplications for each value. Writing a value and reading it back takes longer.
_MOST_REPEAT = 1.5  # Columns that repeat more work than this are slower than two passes with a file between them.
_SLOW = 2  # A layout's time, as a multiple of the least possible.
_STATISTICS_BYTES = 32  # For each value of a reduction: its totals, and their temporaries.


@dataclass(eq=False)
class Step:
    """One layer that runs whole, or a pass.

    Attributes:
        makes: The layer, or the pass's targets.
        reads: The layers that must be complete beforehand.
        need: Its working memory in bytes.
        keeps: The layer whose output it keeps for later steps, if any.
        reductions: The layers that gather its target's bands. Their outputs are kept too.
    """

    makes: Sequence[Layer]
    reads: Collection[Layer]
    need: float
    keeps: Layer | None = None
    reductions: Sequence[Layer] = ()
    sweep: Pass | None = None
    layout: Layout | None = None

    @property
    def widths(self) -> tuple[int, ...]:
        return self.layout.widths if self.layout else ()

    @cached_property
    def work(self) -> float:
        """A rough measure of its time, for a progress bar."""
        layers = self.sweep.layers if self.sweep else self.makes
        return sum((layer.cost + _CHEAP_TO_REPEAT) * math.prod(layer.shape) for layer in layers)


@dataclass
class Plan:
    """`steps` make no output of the model. They come before the `last_steps`, which make those in any order.

    Attributes:
        in_files: The kept layers that wait in files.
        disk: The most bytes in those at once.
        last_read: For each kept layer that the last steps do not need, the step after which it can go.
    """

    steps: list[Step]
    last_steps: list[Step]
    in_files: set[Layer] = field(default_factory=set)
    disk: int = 0
    last_read: dict[Layer, Step] = field(default_factory=dict)


class TooLarge(Exception):
    """No plan fits. `step` is the one that needs the most."""

    def __init__(self, step: Step) -> None:
        self.step = step


def whole_call_bytes(layers: Sequence[Layer]) -> float:
    """About the most memory that the model's own call takes, with a margin for arrays that its code holds on to."""
    last_user = {operand.layer: layer for layer in layers for operand in layer.operands}
    held = most = 0.0
    for layer in layers:
        held += layer.nbytes * (layer.value is None)
        most = max(most, held + layer.scratch * layer.nbytes)
        held -= sum(x.nbytes for x in {own.layer for own in layer.operands} if last_user[x] is layer and x.operands)
    return 1.25 * most


class Planner:
    """Plans one graph.

    Args:
        layers: Each after its operands.
        tracks: Their tracks.
        outputs: The model's outputs. No layer reads them.
        readers: The layers that read lazy inputs.
        is_on_host: Whether the layers run on the CPU.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        tracks: Tracks,
        outputs: Sequence[Layer],
        readers: Sequence[Layer],
        is_on_host: bool,
    ) -> None:
        self._layers, self._tracks, self._outputs, self._readers = layers, tracks, outputs, readers
        self._is_on_host = is_on_host
        self._users: dict[Layer, list[Layer]] = {layer: [] for layer in layers}
        self._must_keep = set[Layer]()
        self._cost_from_input: dict[Layer, float] = {}
        for layer in layers:
            for x, links in layer.operands:
                self._users[x].append(layer)
                wraps = any(isinstance(reach, Wrapped) for _, reach in links.values())
                is_in_step = layer in tracks.local and tracks.of(x).keys() == tracks.of(layer).keys() and not wraps
                if not is_in_step and layer not in tracks.gathered:
                    self._must_keep.add(x)
            costs = (self._cost_from_input[own.layer] for own in layer.operands)
            self._cost_from_input[layer] = (
                layer.cost + sum(costs) if layer in tracks.local or not layer.run else math.inf
            )
        self._laid_out: dict[tuple[Layer, ...], tuple[Pass, Layout]] = {}

    def plan(self, room: float) -> Plan:
        """A pass that is too large for the room, even in columns, is split in two, until all fit."""
        while True:
            steps = self._steps(room)
            splits = {split for step in steps if (split := self._split(step, room)) is not None}
            if not splits:
                break
            self._must_keep |= splits
        if (largest := max(steps, key=lambda step: step.need)).need > room:
            raise TooLarge(largest)
        is_last = {step: step.makes[0] in self._outputs for step in steps}
        plan = Plan([step for step in steps if not is_last[step]], [step for step in steps if is_last[step]])
        _place(plan, room)
        return plan

    def _split(self, step: Step, room: float) -> Layer | None:
        if step.sweep is None or step.need <= room:
            return None
        return inner[len(inner) // 2] if (inner := self._splittable(step.sweep)) else None

    def _splittable(self, sweep: Pass) -> list[Layer]:
        """The layers after which a pass can be split, with real work on both sides."""
        costly = [layer for layer in sweep.layers if layer.cost]
        return [layer for layer in costly[:-1] if layer not in self._must_keep]

    def _is_worth_repeating(self, layer: Layer) -> bool:
        """Whether to compute a layer again in each pass that reads it, and keep its operands in its place."""
        large = (own.layer for own in layer.operands if self._tracks.has_space(own.layer))
        is_no_smaller = sum(x.nbytes for x in large) <= layer.nbytes
        is_cheap = not layer.cost or self._cost_from_input[layer] <= _CHEAP_TO_REPEAT
        return layer not in self._readers and is_no_smaller and is_cheap

    def _passes(self) -> tuple[dict[Layer, list[Layer]], set[Layer]]:
        """The layers of each pass, by the pass's last layer; and which of those last layers must be kept.

        It goes back from the outputs, and gives each local layer to the passes of the layers that read it. A layer that
        would so be computed more than once ends a pass of its own instead, unless it is worth repeating.
        """
        tracks, kept = self._tracks, set[Layer]()
        passes: dict[Layer, set[Layer]] = {}
        last_outputs: dict[frozenset[Track], Layer] = {}  # Outputs that have the same tracks share a pass.
        for layer in (layer for layer in reversed(self._layers) if layer in tracks.local):
            later = set().union(*(passes[user] for user in self._users[layer] if user in passes))
            is_gathered = any(user in tracks.gathered for user in self._users[layer])
            needed_in = later | {layer} if is_gathered else later
            # A gathered layer is computed in full anyway. Repeating it helps only if nothing else must then be kept.
            may_repeat = self._is_worth_repeating(layer) and (
                not is_gathered or self._cost_from_input[layer] <= _CHEAP_TO_REPEAT
            )
            if layer in self._outputs:
                passes[layer] = {last_outputs.setdefault(frozenset(tracks.of(layer)), layer)}
            elif layer in self._must_keep or (len(needed_in) > 1 and not may_repeat):
                passes[layer] = {layer}
                kept.add(layer)
            else:
                passes[layer] = needed_in
        members: dict[Layer, list[Layer]] = {}
        for layer, lasts in reversed(passes.items()):
            for last in lasts:
                members.setdefault(last, []).append(layer)
        return members, kept

    def _steps(self, room: float) -> list[Step]:
        (members, kept), tracks, steps = self._passes(), self._tracks, list[Step]()
        for layer in self._layers:
            reductions = [user for user in self._users[layer] if user in tracks.gathered]
            if layer in members:
                steps.append(self._pass(members[layer], layer if layer in kept else None, reductions, room))
                continue
            if layer.run and layer not in tracks.local and layer not in tracks.gathered:
                steps.append(self._whole(layer))
            if reductions:
                steps.append(self._pass([tracks.copy_of(layer)], None, reductions, room))
        return steps

    def _whole(self, layer: Layer) -> Step:
        reads = {own.layer for own in layer.operands}
        need = sum(x.nbytes for x in reads if x.value is None) + layer.nbytes * (1 + layer.scratch)
        return Step([layer], reads, need, None if layer in self._outputs else layer)

    def _pass(self, layers: list[Layer], keeps: Layer | None, reductions: list[Layer], room: float) -> Step:
        gathering = _STATISTICS_BYTES * sum(math.prod(own.shape) for own in reductions)
        if (key := tuple(layers)) not in self._laid_out:
            targets = [layer for layer in layers if layer in self._outputs] or layers[-1:]
            sweep = Pass(layers, targets, self._tracks.in_order(targets[0]), self._readers)
            most_repeat = _MOST_REPEAT if self._splittable(sweep) else math.inf
            # oneDNN lays a layer's weights out anew at each call. Leave room for that, unless nothing would then fit.
            constants = (x.nbytes for layer in layers if layer.cost for x, _ in layer.operands if x.value is not None)
            for weights in (2 * max(constants, default=0), 0):
                layout = choose(sweep, room - gathering - weights, self._is_on_host, most_repeat)
                if layout.need <= room - gathering - weights and (not weights or layout.time < _SLOW):
                    break
            self._laid_out[key] = sweep, layout._replace(need=layout.need + weights)
        sweep, layout = self._laid_out[key]
        return Step(sweep.targets, sweep.sources, layout.need + gathering, keeps, reductions, sweep, layout)


def _place(plan: Plan, room: float) -> None:
    """Keep in memory what fits beside every step of its life. Small arrays go first, and then the largest."""
    steps = [*plan.steps, *plan.last_steps]
    firsts = {layer: n for n, step in enumerate(steps) for layer in (step.keeps, *step.reductions) if layer}
    lasts = {layer: n for n, step in enumerate(steps) for layer in step.reads}
    lives = {
        layer: range(first, lasts[layer] + 1 if lasts[layer] < len(plan.steps) else len(steps))
        for layer, first in firsts.items()
    }
    plan.last_read = {layer: steps[life[-1]] for layer, life in lives.items() if life[-1] < len(plan.steps)}
    used, disk = [step.need for step in steps], [0] * len(steps)
    for layer in sorted(lives, key=lambda own: (own.is_array and own.nbytes > room / 200, -own.nbytes)):
        # A whole layer's need already counts its inputs and its output.
        beside = [n for n in lives[layer] if steps[n].sweep or not (layer in steps[n].reads or layer is steps[n].keeps)]
        if not layer.is_array or all(used[n] + host_bytes(layer) <= room for n in beside):
            for n in beside:
                used[n] += host_bytes(layer)
        else:
            plan.in_files.add(layer)
            for n in lives[layer]:
                disk[n] += host_bytes(layer)
    plan.disk = max(disk)

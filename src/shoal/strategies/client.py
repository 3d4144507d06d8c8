"""Runs steps on a client's part of several replicas: its first in this process, and the others in helpers."""

import marshal
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch

from shoal.data.batches import to_device
from shoal.errors import MismatchError, UnavailableError
from shoal.runtime.ambient import Surroundings
from shoal.runtime.devices import make_current
from shoal.runtime.interrupts import Aborted, shield
from shoal.runtime.mirror import origins
from shoal.runtime.mirror.nodes import Node
from shoal.runtime.mirror.pickling import Encoded
from shoal.runtime.mirror.reach import Reach
from shoal.runtime.mirror.sender import Sender
from shoal.runtime.tuning import Heap, share_threads, unshare_threads
from shoal.strategies.agreement import Agreement, describe_error, rebuild_error
from shoal.strategies.base import Strategy, one_step_at_a_time
from shoal.strategies.crew import Abandoned, Crew, lost, replica_name
from shoal.strategies.participant import END_OF_STEP, MERGE_CALL, Participant
from shoal.strategies.protocol import Call, Failure, Order, Setup, local_objects
from shoal.training.inventory import Inventory, objects
from shoal.training.shared_state import unshare_written
from shoal.values import scope
from shoal.values.calls import Arguments, detached, part_for, regroup_arguments, regroup_results
from shoal.values.per_replica import Counts


class Client:
    """It holds all that must not be lost, so after a failed step the helpers are simply put into its state."""

    def __init__(self, strategy: Strategy, setup: Setup, keep: object = None) -> None:
        """`keep` is anything that the wiring needs to stay alive."""
        self._kept = keep
        self._team, self._tasks = strategy._team, strategy._team.tasks
        self._crew = Crew(setup, self._tasks)
        origins.note_running_scripts()
        self._setup, self._device = setup, strategy.device
        self._has_accelerators = setup.kinds != {"cpu"}
        self._strategy = weakref.ref(strategy)
        self._seeds, self._serial, self._heap = strategy._seeds, 0, Heap()
        self._loss: UnavailableError | None = None
        self._sender: Sender
        self._surroundings: Surroundings
        self._agreement: Agreement | None = None
        self._participant: Participant | None = None
        self._call: Call
        self._on_read: list[tuple[Any, list[torch.Tensor]]] = []
        """The on-read variables that the running step reaches, with their copies from before it."""

    def run(self, strategy: Strategy, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """See `Strategy.run`."""
        if self._loss is not None:
            raise UnavailableError(str(self._loss))
        named = [
            ("self" if type(fn) is MethodType else getattr(fn, "__name__", "fn"), fn),
            *((f"args[{i}]", arg) for i, arg in enumerate(args)),
            *kwargs.items(),
        ]
        arguments = Arguments(named, self._team)
        counts = arguments.counts(strategy.loss_reduction)
        try:
            self._crew.set_call(self._serial)
            return self._run(strategy, self._ready(strategy), (fn, args, kwargs), arguments, counts)
        except Abandoned:
            self._tasks.report_loss("Ctrl-C was pressed twice.")
            self._crew.close(is_broken=True)
            self._crew, self._participant = Crew(self._setup, self._tasks), None
            raise KeyboardInterrupt from None
        except _Broken as broken:
            self._loss = lost(self._crew, self._tasks, broken.args[0])
            self._crew.close(is_broken=True)
            raise self._loss from None
        finally:
            self._crew.set_call(None)
            self._crew.show_output()

    def close(self) -> None:
        """Ends the helpers, and puts back the settings of this process."""
        self._crew.close()
        self._participant = self._agreement = None
        self.__dict__.pop("_sender", None)
        unshare_threads(self)
        self._heap.release()

    def _ready(self, strategy: Strategy) -> Participant:
        """This process's replica. At first, and when track has been lost, it starts with helpers that know nothing."""
        with _ConnectionGuard():
            self._crew.check_none_has_ended()
            if self._participant is not None:
                if not self._sender.graph.is_broken:
                    return self._participant
                self._crew.broadcast(Order.RESET)
        share_threads(self, self._setup.threads)
        with _ConnectionGuard():
            group = self._crew.group()
        make_current(self._device)  # A TPU cannot be used before it is connected.
        self._surroundings = Surroundings(self._setup.kinds)
        self._sender = Sender(local_objects(strategy, self._device), self._device, one_step_at_a_time)
        self._agreement = Agreement(self._tasks, self._sender.graph) if self._tasks.size > 1 else None
        self._participant = Participant(strategy, group, self._sender.graph, self._heap)
        return self._participant

    def _run(self, strategy: Strategy, me: Participant, step: Any, arguments: Arguments, counts: Counts) -> Any:
        roots = self._sender.roots(arguments.captured)
        self._crew.group().begin()
        reach, copies, (fn, args, kwargs) = self._dispatch(me, roots, step, arguments, counts)
        try:
            try:
                me.begin(strategy, self._call, self._merge)
                me.resume(self._call, reach, copies)
                result, copies = detached(strategy._call_step(fn, args, kwargs), copy=True), me.on_read_copies()
                me.pause(END_OF_STEP)
            except BaseException as error:
                self._recover(strategy, me, error)
            return regroup_results(self._collect(me, result, copies), counts, self._team.own)
        finally:
            me.end()
            while self._on_read:  # The step has failed.
                variable, before = self._on_read.pop()
                variable.undo_step(before)

    def _merge(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        strategy, me, counts = self._strategy(), self._participant, self._call.counts
        assert strategy is not None and me is not None and me.reach is not None
        with shield:
            mine, copies, roots = detached((args, kwargs), copy=True), me.on_read_copies(), me.reach.roots
            me.pause(MERGE_CALL)
            try:
                args, kwargs = regroup_arguments(self._collect(me, mine, copies), counts, self._team.own)
                me.reach = me.effects = None  # From here on, changes are the script's.
                with scope.in_scope(strategy):
                    result = shield.exposed(fn, (strategy, *args), kwargs)
                arguments = Arguments([("the result of merge_call", result)], self._team)
                roots = roots + self._sender.roots(arguments.captured)
                reach, copies, result = self._dispatch(me, roots, result, arguments, counts)
            except BaseException:
                self._tasks.fail()
                self._crew.broadcast(Order.ABORT)
                self._crew.group().fail()
                raise
            me.resume(self._call, reach, copies)
        return result

    def _dispatch(
        self, me: Participant, roots: list[Node], value: Any, arguments: Arguments, counts: Counts
    ) -> tuple[Reach, list[torch.Tensor], Any]:
        """Sends each helper its part of `value`, and returns this replica's. If it raises, no helper has started."""
        own, of_helpers = self._team.own, [rank // self._setup.grid.model for rank in self._setup.ranks[1:]]

        def part(rank: int, place: Callable[[Any], Any]) -> Any:
            return part_for(rank, value, counts, place, own) if arguments.distributed else value

        def prepare() -> tuple[Reach, list[list[torch.Tensor]], list[Encoded], bool]:
            reach = self._scan(me, roots)
            copies, cached = self._check_out_variables(me.inventory(reach))
            with _ConnectionGuard():
                has_new_objects = self._send_update(reach)
                if has_new_objects and reach.regions:  # Pickling can change a module: torch.fx recompiles its own.
                    self._send_update(reach := self._scan(me, roots))
            place = partial(_ToDevice, self._device) if self._has_accelerators else _as_it_is
            encoded = [self._sender.encode((part(rank, place), copies[rank], cached), reach) for rank in of_helpers]
            return reach, copies, encoded, has_new_objects

        reach, copies, encoded, has_new_objects = prepare()
        mine = part(own[0], partial(to_device, device=self._device))
        seeds = self._seeds.next()
        if self._agreement is not None:
            with _ConnectionGuard():
                seeds, has_new_objects, has_changed = self._agreement.before_step(
                    me.inventory(reach), counts, seeds, has_new_objects
                )
            if has_changed:
                reach, copies, encoded, _ = prepare()
                self._agreement.forget_edits()
        sent = [node.handle for node in reach.roots if node.is_sent]
        self._call = Call(self._serial, sent, counts, seeds, scope.state.defers_gradients, has_new_objects)
        self._serial += 1
        head = self._call.pack()
        with _ConnectionGuard():
            for channel, (body, blobs) in zip(self._crew.channels, encoded, strict=True):
                channel.send(Order.CALL, head + body, blobs)
        return reach, copies[own[0]], mine

    def _scan(self, me: Participant, roots: list[Node]) -> Reach:
        reach = self._sender.scan(roots)
        if self._device.type != "cpu" and (new := [node for node in reach.owners() if not node.is_sent]):
            for owner in sorted(objects(new), key=lambda owner: isinstance(owner, torch.optim.Optimizer)):
                self._strategy()._placement.adopt(owner)  # type: ignore[union-attr]
            reach = self._sender.scan(roots)
        if reach.regions and unshare_written(objects(me.inventory(reach).optimizers), self._sender.graph):
            reach = self._sender.scan(roots)
        return reach

    def _check_out_variables(self, inventory: Inventory) -> tuple[list[list[torch.Tensor]], Any]:
        """Each replica's copies of the on-read variables, and the reads that `cache_variable_reads` has cached."""
        variables = objects(inventory.variables)
        for variable in variables:
            variable.join(self._strategy())
        self._on_read = [(variable, variable.copies()) for variable in objects(inventory.on_read)]
        copies = [[copies[rank] for _, copies in self._on_read] for rank in range(self._team.size)]
        cache = scope.state.cached_reads
        return copies, None if cache is None else [cache[id(v)] for v in variables if id(v) in cache]

    def _send_update(self, reach: Reach) -> bool:
        if (settings := self._surroundings.changes()) is not None:
            self._crew.broadcast(Order.SETTINGS, settings)
        if (update := self._sender.take_update(reach)) is None:
            return False
        if self._agreement is not None:
            self._agreement.note_edits(update.written)
        imports = (list(map(os.path.abspath, sys.path)), sys.argv) if update.has_new_objects else None
        self._crew.broadcast(Order.RELEASE, marshal.dumps((update.freed, update.kept, imports)))
        if update.changes is not None:
            self._crew.broadcast(Order.UPDATE, *update.changes)
        return update.has_new_objects

    def _collect(self, me: Participant, mine: Any, copies: list[torch.Tensor]) -> list[Any]:
        """Every replica's result, after a stretch that went well."""
        assert me.effects is not None
        self._sender.accept(me.effects)
        outcomes = [(mine, copies), *self._replies()][:: self._setup.grid.model]
        with _ConnectionGuard():
            by_task = self._tasks.exchange(END_OF_STEP, [each for _, each in outcomes]) if self._on_read else []
        on_read, self._on_read = self._on_read, []
        for position, (variable, before) in enumerate(on_read):
            variable.end_step(before, [each[position] for task in by_task for each in task], self._call.counts)
            self._sender.graph.find_id(id(variable)).accept_writes()  # type: ignore[union-attr]
        return [result for result, _ in outcomes]

    def _replies(self) -> list[Any]:
        with _ConnectionGuard():
            messages = self._crew.replies()
        known = local_objects(self._strategy(), self._device)
        return [self._sender.decode(message, known) for message in messages]

    def _recover(self, strategy: Strategy, me: Participant, error: BaseException) -> NoReturn:
        """Stops the helpers, arranges for them to be put right, and raises the error that started it."""
        self._crew.is_failing = True
        try:
            with _ConnectionGuard():
                if isinstance(error, Abandoned | _Broken | UnavailableError):
                    raise error
                self._crew.check()
                me.fail()
        finally:
            me.leave()
        failures: list[Failure] = self._replies()
        if isinstance(error, Exception) and not isinstance(error, MismatchError):
            error.add_note(f"Raised on {replica_name(self._team.own[0], self._device)}.")
        causes = [None if isinstance(error, Aborted) else error, *(failure.error for failure in failures)]
        cause = next((cause for cause in (*causes, shield.pending) if cause is not None), None)
        has_lost_track = self._sender.graph.is_broken or any(failure.has_lost_track for failure in failures)
        with _ConnectionGuard():
            described = None if cause is None or self._agreement is None else describe_error(cause)
            reports = self._tasks.exchange("the end of a step that has failed", [has_lost_track, described])
        if any(has_lost_track for has_lost_track, _ in reports):
            self._sender.graph.is_broken = True
        elif me.effects is not None and me.reach is not None:
            self._sender.repair(me.effects, me.reach, [handle for failure in failures for handle in failure.changed])
        if cause is error:
            raise error
        if cause is None:
            elsewhere = (rebuild_error(described) for _, described in reports if described)
            cause = next(elsewhere, RuntimeError("The step went on after it had failed."))
        raise cause from None


class _Broken(BaseException):
    """The connection to a helper has broken. A step's own `ConnectionError` is no such thing."""


class _ConnectionGuard:
    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ConnectionError | UnavailableError):
            raise _Broken(error) from None


class _ToDevice:
    """Unpickles as a part that is on the helper's device."""

    def __init__(self, device: torch.device, part: Any) -> None:
        self._arguments = part, device

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, self._arguments


def _as_it_is(part: Any) -> Any:
    return part

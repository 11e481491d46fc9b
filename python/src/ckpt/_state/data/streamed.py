"""An epoch of any iterable. Its place is found by its own state, or else by reading it again."""

import copy
import sys
from collections.abc import Iterator

from ..values import Value
from . import fingerprints, parts, watching
from .draws import Generators
from .epoch import Epoch, Position, Way
from .leftovers import Leftovers
from .steering import Steering
from .watch import drop_unread_iterator
from .workers import Reseeded, WorkerInit


class StreamedEpoch(Epoch):
    def __init__(self, loader: Value, leftovers: Leftovers, steering: Steering, beginning: Position) -> None:
        super().__init__(loader, leftovers, steering, beginning)
        self._read: Value = None  # the loader, or a copy that stands in for it
        self._batches: Iterator[Value] | None = None
        # What has been fetched and not taken: a batch, or the error that came in its place.
        self._ahead: list[tuple[Value, Exception | None]] = []
        self._before_ahead: Value = None  # what a save stores until that is taken
        self._opening: Value = None  # the loader's state before the first batch
        # A loader's state may lack the order that its first batch drew, and many count wrongly after a
        # resume. Only the next batch can show that, so a save then reads it ahead.
        self._has_drawn = self._was_resumed = False

    def take(self) -> Value:
        if self._batches is None:
            self._begin(None)
        if not self._ahead:
            with self._draws.generators, self._leftovers.watch():
                self._fetch()
        batch, error = self._ahead.pop()
        position, self._before_ahead = self.position, None
        position.taken += type(error) is not StopIteration
        if error:
            try:
                raise error
            finally:
                del error  # or a circle through this frame would keep the workers alive
        position.batches += 1
        # Reading from a GPU stalls the trainer, so that is done ever more rarely.
        is_rare = position.batches & (position.batches - 1) == 0
        position.fingerprint = fingerprints.of_value(batch, position.fingerprint, wait_for_device=is_rare)
        if position.batches == 1:
            position.first = position.fingerprint
            position.origin = {"first": position.first} | position.origin
        return batch

    def skip(self) -> None:
        self.take()

    def following(self) -> Epoch:
        following = super().following()
        assert isinstance(following, StreamedEpoch)
        following._read = self._read  # its workers may be persistent
        return following

    def _fetch(self) -> None:
        assert self._batches is not None
        with self._steering.drawing(self.position.taken):
            try:
                self._ahead = [(next(self._batches), None)]
            except Exception as error:  # noqa: BLE001 (take raises it)
                self._ahead = [(None, error.with_traceback(None) if type(error) is StopIteration else error)]

    def _prepare(self) -> Value:
        """Returns the object whose state_dict holds the place, or None."""
        position, loader = self.position, self._loader
        if self._read is None:
            self._read = loader
            if parts.is_unchanged_loader(loader) and loader.persistent_workers:
                seeds = position.seeds = position.seeds or self._draws.generators.seeds()
                self._read = _with_new_workers(
                    loader, position.epoch, seeds.get(".generator", seeds["torch"])
                )
            watching.watch(self._read)
        if parts.is_stateful(self._read):
            return self._read
        reads_here = parts.is_unchanged_loader(loader) and not loader.num_workers
        return loader.dataset if reads_here and parts.is_stateful(loader.dataset) else None

    def _begin(self, opening: Value) -> None:
        generators, origin = self._draws.generators, self.position.origin
        if self._read is None:
            with Generators(self._loader):
                _restart_inner(self._loader, were_running=origin and origin["epoch"] < self.position.epoch)
        with self._first_fetch():
            holder = self._prepare()
            if opening is not None:
                watching.load(holder, copy.deepcopy(opening))
            self._batches = iter(self._read)
            if holder is not None:
                before = generators.snapshot()
                opening = copy.deepcopy(watching.save(holder)) if opening is None else opening
            self._fetch()
            self._has_drawn = holder is not None and generators.snapshot() != before
            self._opening = opening

    @classmethod
    def ways_to(cls, saved: Position) -> list[Way]:
        if saved.own is None:
            return [cls.replay]
        # A loader whose data is not repeatable can only be taken at its word.
        return [
            cls._jump,
            cls._replay_from_opening,
            cls.replay,
            *([] if saved.own["has_drawn"] else [cls._trust]),
        ]

    def replay(self, saved: Position) -> bool:
        position = self.position
        while position.taken < saved.taken and position.first in (None, saved.first):
            try:
                self.take()
            except StopIteration:
                return False
            except Exception:
                if position.taken - position.batches > saved.taken - saved.batches:
                    raise  # the trainer did not get this one
        return (position.batches, position.fingerprint) == (saved.batches, saved.fingerprint)

    def _replay_from_opening(self, saved: Position) -> bool:
        self._begin(saved.own["opening"])
        if type(self._ahead[0][1]) is StopIteration:
            self._begin(None)  # the state was still that of the last epoch's end
        return self.replay(saved)

    def _jump(self, saved: Position) -> bool:
        return self._trust(saved) and (
            saved.own["next"] is None or saved.own["next"] == self._fingerprint_ahead()
        )

    def _trust(self, saved: Position) -> bool:
        """Goes by the loader's own state, unless that has not changed since the epoch began."""
        own, self.position = saved.own, copy.copy(saved)
        holder = self._prepare()
        if holder is None or fingerprints.are_equal(own["state"]["state"], own["opening"]["state"]):
            return False

        def reopen() -> None:
            parts.set_epoch(self._loader, saved.epoch)
            watching.load(holder, copy.deepcopy(own["state"]))
            with watching.ending_with_the_epoch(holder):
                self._batches = iter(self._read)

        def fetch() -> None:
            self._steering.catch_up(saved.taken)
            if own["next"] is not None or saved.is_done:
                self._fetch()

        self._draws.go_on_from(own["draws"], reopen, fetch)
        self._opening, self._has_drawn, self._was_resumed = own["opening"], own["has_drawn"], True
        self._before_ahead = own if self._ahead else None
        if own["next"] is None and self._ahead and self._ahead[0][1] is None:
            # Its state after an epoch's last batch is that before the next epoch's first.
            with self._draws.generators:
                watching.load(holder, copy.deepcopy(own["state"]))
            self._batches, self._ahead = iter(()), []
        return True

    def _fingerprint_ahead(self) -> int | None:
        batch, error = self._ahead[0]
        if error and type(error) is not StopIteration:
            return None
        return fingerprints.of_value(batch, wait_for_device=True)

    def describe(self) -> Position:
        own = self._before_ahead
        if own is None and self._batches is not None and (holder := self._prepare()) is not None:
            with self._draws.generators:
                own = self._describe_holder(holder)
        is_done = 0 < self.position.batches == self._length()
        return self._described(is_done=is_done, own=own)

    def _describe_holder(self, holder: Value) -> Value:
        state = watching.save(holder)
        if not watching.holds_place(holder, state):
            return None
        own = {"state": state, "opening": self._opening, "has_drawn": self._has_drawn, "next": None}
        if self._ahead or not (self._has_drawn or self._was_resumed):
            return own | {"draws": self._draws.describe()}
        own |= {"state": copy.deepcopy(state), "draws": self._draws.describe(self._fetch)}
        self._before_ahead = own = own | {"next": self._fingerprint_ahead()}
        return own

    def _length(self) -> int | None:
        """The length of a stream is only a guess."""
        is_stream = any(
            parts.is_torch(part, "IterableDataset") for part in parts.chain_of(self._loader).values()
        )
        return None if is_stream else parts.length_of(self._loader)


def _with_new_workers(loader: Value, epoch: int, seed: int) -> Value:
    """Returns a copy whose persistent workers do the same in an epoch, whichever they began with."""
    twin = copy.copy(loader)
    vars(twin).pop("_get_iterator", None)  # private: a Watch of the original
    vars(twin).update(_iterator=None, generator=sys.modules["torch"].Generator().manual_seed(seed))
    if parts.is_torch(loader.dataset, "IterableDataset") and not parts.is_pipe(loader.dataset):
        vars(twin).update(
            dataset=Reseeded(loader.dataset, epoch), worker_init_fn=WorkerInit(loader.worker_init_fn)
        )
    return twin


def _restart_inner(wrapper: Value, *, were_running: bool) -> None:
    """Starting persistent workers draws a number, which later epochs do not."""
    for loader in watching.loaders_in(wrapper).values():
        drop_unread_iterator(loader)
    for path, part in parts.chain_of(wrapper).items():
        is_inner = parts.is_torch(part, "DataLoader") and (path or not parts.is_unchanged_loader(part))
        if is_inner and part.persistent_workers:
            part._iterator = None  # private: nothing else ends them
            if were_running:
                iter(part)

"""Writes checkpoints while training goes on, and reads them back."""

import shutil
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path
from queue import Queue
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lmloom.base import atomic
from lmloom.base.errors import LmloomError, failed_write
from lmloom.stored import checkpoints
from lmloom.stored.checkpoints import Checkpoint, CheckpointIndex, History
from lmloom.trainer.checkpoint.selection import outdated
from lmloom.trainer.job import Job
from lmloom.trainer.launch import devices, heartbeat
from lmloom.trainer.model.loading import explaining
from lmloom.trainer.optimizer import MOMENTS
from lmloom.trainer.strategies import State, Strategy

_PIECE_BYTES = 1 << 29
_HOST_SHARE = 0.25  # Of a rank's CPU memory, for the copies that wait to be written.
_IN_CPU_MEMORY = {"cpu"}
_Copies = Queue[State | BaseException | None]  # The pieces, and then None or the error that ended the copying.


def read_state(checkpoint: Checkpoint) -> State:
    """Reads the weights and the optimizer's state, as views of the mapped files."""
    state: State = defaultdict(dict)
    with explaining(
        f"The checkpoint {checkpoint.folder} is damaged",
        "Delete its folder, and lmloom will use the previous checkpoint.",
    ):
        for path in checkpoint.folder.glob("state-*.pt"):
            for part, values in torch.load(path, map_location="cpu", weights_only=True, mmap=True).items():
                state[part].update(values)
    return state


class Saver:
    """Each rank copies its share of the tensors to CPU memory in pieces, and a thread writes and frees each piece.

    Plain tensors are borrowed, since nothing changes them before `release`. So a GPU's are copied while the next
    step's passes run, and a CPU's are written with no copy.
    Rank 0's thread commits once it sees every rank's first file, so no collective runs beside a step's.
    With a remote, each rank's thread also uploads its files, and rank 0's waits for those uploads.
    """

    def __init__(self, job: Job, strategy: Strategy, files: dict[str, bytes]) -> None:
        """Each checkpoint also gets the objective's `files`."""
        self._job, self._strategy, self._world, self._files = job, strategy, strategy.world, files
        self._writing: Future[None] | None = None
        self._is_returned = threading.Event()
        self._saved_at = time.monotonic()
        if self._world.is_main:
            for leftover in job.checkpoints.glob(".*.partial"):
                atomic.remove(leftover)
        own = job.checkpoints.resolve()
        self._is_on_mains_disk = not job.remote or self._world.from_main(lambda: own) == own

    def is_due(self, step: int, steps_per_epoch: int) -> bool:
        every = self._job.train.checkpoint
        is_at_epoch = every.epochs is not None and step % (every.epochs * steps_per_epoch) == 0
        return is_at_epoch or step % every.steps == 0 or time.monotonic() - self._saved_at > 60 * every.minutes

    def save(self, history: History, *, with_optimizer: bool = True) -> None:
        """Starts to write a checkpoint. Every rank calls this. The weights alone are a third of the size."""
        self.wait()
        strategy, device = self._strategy, self._world.device
        self._is_returned.clear()
        pieces, so_far = self._pieces(with_optimizer), History(*map(list, vars(history).values()))
        folder = checkpoints.folder_of(self._job.checkpoints, history.step, with_optimizer=with_optimizer)
        if strategy.has_plain_weights and device.type in _IN_CPU_MEMORY:
            self._writing = ThreadPoolExecutor(1).submit(self._write, folder, iter(list(pieces)), so_far)
        else:
            copies = _Copies(max(1, int(_HOST_SHARE * devices.host_memory()) // _PIECE_BYTES))
            self._writing = ThreadPoolExecutor(1).submit(self._write, folder, _taken(copies), so_far)
            if strategy.has_plain_weights:
                ThreadPoolExecutor(1).submit(self._copy, list(pieces), copies, _side_stream(device))
            else:
                self._copy(pieces, copies, None)
        if with_optimizer:
            self._saved_at = time.monotonic()

    def release(self) -> None:
        """Returns once the weights and moments may change."""
        if self._writing and not self._is_returned.is_set():
            heartbeat.beat(heartbeat.WRITING)
            self._is_returned.wait()
            heartbeat.beat()

    def check(self) -> None:
        """Raises the writing thread's error, such as a full disk."""
        if self._writing and self._writing.done():
            self._writing.result()

    def wait(self, seconds: float | None = None) -> None:
        if self._writing:
            heartbeat.beat(heartbeat.WRITING)
            self._writing.result(seconds)
            heartbeat.beat()

    def _pieces(self, with_optimizer: bool) -> Iterator[State]:
        """Yields this rank's share. All ranks end a piece at the same tensor, so that they copy side by side."""
        world, counters = self._world, self._strategy.counters()
        piece, size = defaultdict[str, Any](dict, counters if world.is_main else {}), 0
        entries = [  # A weight that was never updated has no moments.
            (part, name)
            for name, updates in counters["updates"].items()
            for part in ("weight", *(MOMENTS if with_optimizer and updates else ()))
        ]
        for number, (part, name) in enumerate(entries):
            if size >= _PIECE_BYTES * world.size:
                heartbeat.beat(heartbeat.WRITING)  # It may have to wait for the disk now.
                yield dict(piece)
                piece, size = defaultdict(dict), 0
            whole = self._strategy.gather(part, name)
            if number % world.size == world.rank:
                piece[part][name] = whole.detach()
            size += whole.nbytes
            heartbeat.beat()
        yield dict(piece)

    def _copy(self, pieces: Iterable[State], copies: _Copies, stream: Any) -> None:
        """Waits whenever the writer is a full queue behind."""
        try:
            if stream:  # A new thread starts on GPU 0, and would open a context there.
                torch.cuda.set_device(stream.device)
            with torch.cuda.stream(stream) if stream else nullcontext():
                for piece in pieces:
                    copies.put(tree_map_only(torch.Tensor, lambda each: each.to("cpu", copy=True), piece))
                    piece.clear()
        except BaseException as error:
            copies.put(error)
            raise
        self._is_returned.set()
        copies.put(None)

    def _write(self, folder: Path, pieces: Iterator[State], history: History) -> None:
        partial, rank, written = atomic.aside(folder), self._world.rank, list[Path]()
        try:
            with ExitStack() as files:  # They appear in the opposite order, so the first file stands for all.
                for number, piece in enumerate(pieces):
                    path = partial / (f"state-{rank}-{number}.pt" if number else f"state-{rank}.pt")
                    with files.enter_context(atomic.replacing(path)).open("wb") as file:
                        torch.save(piece, file)  # Given a path, torch hides why a write failed.
                    piece.clear()
                    written.append(path)
                    heartbeat.beat_aside()
                self._is_returned.set()
            if self._job.remote:
                self._job.remote.send(folder, rank, written)
            for path in () if self._is_on_mains_disk else written:
                path.unlink()
            if self._world.is_main:
                self._commit(folder, history)
        except Exception as error:
            for path in (partial / f"state-{rank}.pt", *partial.glob(f"state-{rank}-*.pt")):
                path.unlink(missing_ok=True)  # What is freed here lets a full disk still take the message.
            cause = failed_write(error) or error.__context__ or error  # torch raises its own error over the disk's.
            if isinstance(cause, OSError) and cause.errno and not isinstance(error, LmloomError):
                raise OSError(cause.errno, cause.strerror, str(folder)) from error
            raise
        finally:
            deque(pieces, 0)  # After an error, the copying must not wait for ever for room.
            self._is_returned.set()

    def _commit(self, folder: Path, history: History) -> None:
        job, partial = self._job, atomic.aside(folder)
        shards = shutil.ignore_patterns("train", "validation", "dropped.jsonl")
        shutil.copytree(job.tokens, partial / checkpoints.VOCABULARY, ignore=shards, copy_function=shutil.copyfile)
        atomic.write_json(partial / checkpoints.PROGRESS, vars(history))
        for name, content in self._files.items():
            (partial / name).write_bytes(content)
        sent = job.remote.sizes(folder, self._world.size) if job.remote else {}
        while not (sent or all((partial / f"state-{rank}.pt").exists() for rank in range(self._world.size))):
            time.sleep(0.01)
        validation = history.validated.get(history.step)
        index: CheckpointIndex = {
            "format_version": checkpoints.FORMAT_VERSION,
            "name": job.name,
            "step": history.step,
            "loss": history.steps[-1]["loss"],
            "validation_loss": validation and validation["loss"],
            "origin": job.origin,
            "rules": asdict(job.start.rules),
            "sizes": checkpoints.sizes(partial) | sent,
        }
        atomic.write_json(partial / checkpoints.INDEX, index)
        if job.remote:
            job.remote.commit(folder, partial, sent)
        atomic.commit(folder)
        if folder == checkpoints.folder_of(job.checkpoints, history.step):
            job.events.emit("checkpoint", step=history.step)
        self._prune(history)

    def _prune(self, history: History) -> None:
        run, remote = self._job.checkpoints, self._job.remote
        for old in outdated(self._job, history, [*checkpoints.weights_only(run), *checkpoints.newest_first(run)]):
            atomic.remove(old)
        if remote:
            remote.remove(outdated(self._job, history, remote.folders(run)))


def _taken(copies: _Copies) -> Iterator[State]:
    for each in iter(copies.get, None):
        if isinstance(each, BaseException):
            raise each
        yield each


def _side_stream(device: torch.device) -> Any:
    """A GPU's queue for copies that wait for the step just taken, and do not hold up the next step."""
    if device.type != "cuda":
        return None
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream

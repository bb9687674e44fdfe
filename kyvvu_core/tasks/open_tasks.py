"""An agent's open tasks. With a durable store, idle ones leave memory and come back from it."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from uuid import uuid4

from kyvvu_core.journal import TaskLog
from kyvvu_core.process import Lock, forks
from kyvvu_core.tasks.history import History, TaskOwner
from kyvvu_core.tasks.task import Task
from kyvvu_core.vocabulary.behavior import checked_text
from kyvvu_core.vocabulary.errors import TaskStateError

TASKS_IN_MEMORY = 1000


class OpenTasks:
    def __init__(self, owner: TaskOwner) -> None:
        self._owner = owner
        self.journal = owner.journal
        self._store = owner.journal.store
        # A task that some caller still holds stays the only object for its id.
        self.by_id: weakref.WeakValueDictionary[str, Task] = weakref.WeakValueDictionary()
        self._by_key: weakref.WeakValueDictionary[str, Task] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[str, Task] = OrderedDict()
        self._lock = Lock(reentrant=True)
        self._starting = [Lock(reentrant=True) for _ in range(64)]
        forks.watch(self)

    def starting(self, key: str) -> Lock:
        """Held while a keyed task starts, so that nobody finds it before its `task.start`."""
        return self._starting[hash(key) % len(self._starting)]

    def new(self, task_id: str | None = None, key: str | None = None) -> Task:
        """A task with nothing on record yet. One open task at a time can have each `key`."""
        task_id = str(uuid4()) if task_id is None else checked_text("task_id", task_id)
        task = Task(self._store.create(self._owner.id, task_id, key), self._owner)
        with self._lock:
            if task_id in self.by_id or (key is not None and key in self._by_key):
                raise TaskStateError(f"Task {task_id!r} is already open: use resume_task")
            return self._keep(task)

    def find(self, task_id: str) -> Task:
        """The open task of that id, wherever it was started."""
        task = self.by_id.get(checked_text("task_id", task_id))
        task = task or self._load(self._store.find(self._owner.id, task_id))
        if task is None:
            raise TaskStateError(f"Task {task_id!r} is not open")
        task.catch_up()
        task.check_open()
        return self._keep(task)

    def find_keyed(self, key: str) -> Task | None:
        if task := self._by_key.get(key):
            task.catch_up()
        if not (task and task.is_open):
            if not (task := self._load(self._store.find_keyed(self._owner.id, key))):
                return None
            task.key = key
            task.catch_up()
        return self._keep(task) if task.is_open else None

    def _load(self, log: TaskLog | None) -> Task | None:
        if log is None:
            return None
        with self._lock:
            return self.by_id.setdefault(log.task_id, Task(log, self._owner))

    def _keep(self, task: Task) -> Task:
        with self._lock:
            if task.is_open:
                self.by_id[task.id] = self._recent[task.id] = task
                self._recent.move_to_end(task.id)
                if task.key is not None:
                    self._by_key[task.key] = task
            if self._store.is_durable and len(self._recent) > TASKS_IN_MEMORY:
                self._recent.popitem(last=False)
        return task

    def forget(self, task: History) -> None:
        with self._lock:
            for index, name in (
                (self.by_id, task.id),
                (self._recent, task.id),
                (self._by_key, task.key),
            ):
                if name is not None and index.get(name) is task:
                    del index[name]
        if self.journal.stops.may_apply:
            self.journal.stops.task_ended(task.agent_id, task.id)

    def after_fork(self) -> None:
        for task in list(self.by_id.values()):
            task.after_fork()

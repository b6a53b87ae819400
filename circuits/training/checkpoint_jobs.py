"""The work of a timeline on one checkpoint. Questions and answers can be sent to other machines."""

import dataclasses
import gc
import threading
import weakref
from dataclasses import dataclass

from circuits.ablation.verification import verify
from circuits.core.cache import Entry
from circuits.core.devices import analysis_mode
from circuits.core.errors import InputError, NotEnoughMemoryError
from circuits.core.parts import Edge
from circuits.core.progress import current_progress, reporting_to, silent
from circuits.models.loading import load
from circuits.models.model import Model
from circuits.scores.scoring import score
from circuits.tasks.task import Task
from circuits.training.checkpoint_metrics import read_metrics
from circuits.training.schedule import Outcome, Questions
from circuits.training.series import Source

_ONE_AT_A_TIME = threading.Lock()  # in each process, however many threads its worker has
_WORTH_COLLECTING = 10**6  # weights; a collection takes longer than a small model's whole job


@dataclass(frozen=True)
class Metrics:
    data: str | None
    seed: int
    bos: bool

    def __call__(self, model: Model) -> Entry:
        return read_metrics(model, self.data, self.seed, self.bos)


@dataclass(frozen=True)
class Composition:
    measure: str
    bos: bool

    def __call__(self, model: Model) -> Entry:
        return dataclasses.asdict(score(model, self.measure, bos=self.bos, cache=False))


@dataclass(frozen=True, repr=False)
class Effect:
    edge: Edge
    task: str | Task
    ablation: str | None
    seed: int
    bos: bool

    def __repr__(self) -> str:
        task = self.task.record() if isinstance(self.task, Task) else self.task
        return f"Effect{self.edge, task, self.ablation, self.seed, self.bos}"

    def __call__(self, model: Model) -> Entry:
        options = {"ablation": self.ablation, "seed": self.seed, "bos": self.bos}
        return verify(model, self.edge, self.task, **options).record()  # type: ignore[arg-type]


@dataclass(frozen=True)
class Job:
    device: str | None  # None lets each worker choose its own
    dtype: str
    stream: bool | None = None
    precision: str = "float32"

    def __call__(self, source: Source, questions: Questions) -> Outcome:
        with _ONE_AT_A_TIME, analysis_mode():
            try:
                outcome, lingers = self._answer(source, questions)
            except NotEnoughMemoryError:
                raise  # the machine's fault, and no reason to leave this checkpoint out
            except InputError as error:
                outcome, lingers = str(error), True
            if lingers:
                gc.collect()  # TransformerLens's modules refer to each other, and so would linger
        return outcome

    def _answer(self, source: Source, questions: Questions) -> tuple[Outcome, bool]:
        """Also says whether the model has left anything in memory that is worth collecting."""
        outer = current_progress()

        def downloading(label: str, done: float) -> None:
            if label.startswith("Downloading"):
                outer(f"Downloading step {source.step}", done)

        name = source.path or source.name
        model = load(name, **vars(self), progress=downloading)
        model.name, arch = source.name, model.arch
        with reporting_to(silent):
            answers = {key: question(model) for key, question in questions.items()}
        size = arch.d_model * (arch.d_vocab + 4 * arch.n_layers * arch.d_model)
        alive, model = weakref.ref(model), None  # type: ignore[assignment]
        return answers, size >= _WORTH_COLLECTING or alive() is not None

"""Lets a model answer a benchmark's tasks, in batches, by the same path as `codetune generate`."""

import math
from dataclasses import dataclass

from transformers import set_seed

from codetune.evaluate.settings import EvaluateSettings
from codetune.evaluate.tasks import Task
from codetune.inference.generator import Generator, Reply, Request
from codetune.inference.prompts import chat_request, code_request, read_answer, read_code
from codetune.progress import OnProgress, Progress
from codetune.spy.prefix_state import advance


@dataclass(frozen=True)
class Answer:
    task: Task
    solution: str  # A whole program, with the prompt.
    tokens: int
    is_cut_short: bool

    def record(self) -> dict[str, object]:
        """human-eval appends `completion` to the prompt, and EvalPlus takes `solution` as it is."""
        is_appended = self.solution.startswith(self.task.prompt)  # Not if SPy gave the prompt another layout.
        completion = self.solution.removeprefix(self.task.prompt) if is_appended else f"\n{self.solution}"
        return {"task_id": self.task.id, "completion": completion, "solution": self.solution}


def solve(
    generator: Generator, tasks: list[Task], settings: EvaluateSettings, on_progress: OnProgress
) -> list[Answer]:
    """In the order of the tasks, `settings.samples` for each."""
    requests = [
        chat_request(generator, t.request) if generator.traits.chat else code_request(generator, t.prompt)
        for t in tasks
    ]
    # Prompts of like length share a batch, which then needs little padding.
    order = sorted(range(len(tasks)), key=lambda index: len(requests[index].ids))
    order = [index for index in order for _ in range(settings.samples)]
    answers: list[list[Answer]] = [[] for _ in tasks]
    set_seed(settings.seed)
    for start in range(0, len(order), settings.batch_size):
        on_progress(Progress(f"Asking {generator.files.id}", start, len(order), "answers"))
        batch = order[start : start + settings.batch_size]
        written = _answer_batch(generator, [tasks[n] for n in batch], [requests[n] for n in batch], settings)
        for index, answer in zip(batch, written, strict=True):
            answers[index].append(answer)
    return [answer for own in answers for answer in own]


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that one of k answers passes, without bias (Chen et al., arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _answer_batch(
    generator: Generator, tasks: list[Task], requests: list[Request], settings: EvaluateSettings
) -> list[Answer]:
    def code(row: int, ids: list[int]) -> str:
        return read_code(generator, requests[row], Reply(ids, has_ended=False)).text

    def is_done(row: int, ids: list[int]) -> bool:
        if generator.traits.chat:
            return False
        # Broken SPy decodes only up to its fault, so there the function's end shows only in the blocks.
        if (before := requests[row].constraint.state) and before.blocks:
            after = advance(before, generator.text_after(ids))
            if after and not after.blocks:
                return True
        return tasks[row].solution_in_code(code(row, ids)) is not None

    answers = []
    for row, (task, reply) in enumerate(
        zip(tasks, generator.generate(requests, settings, is_done), strict=True)
    ):
        if generator.traits.chat:
            solution = task.solution_in_answer(read_answer(generator, requests[row], reply).text)
        else:
            solution = task.solution_in_code(python := code(row, reply.ids)) or python
        answers.append(
            Answer(task, solution, len(reply.ids), not (reply.has_ended or is_done(row, reply.ids)))
        )
    return answers

"""Lets a model answer a benchmark's tasks, in batches, by the same path as `codetune generate`."""

import math
from dataclasses import dataclass

from transformers import set_seed

from codetune.completion.answers import read_reply
from codetune.completion.code import Code
from codetune.completion.prompts import Prompt, Prompter
from codetune.evaluate.settings import EvaluateSettings
from codetune.evaluate.tasks import Task
from codetune.inference.generator import Generator, Reply
from codetune.progress import OnProgress, Progress
from codetune.spy.prefix_state import advance


@dataclass(frozen=True)
class TaskAnswer:
    task: Task
    solution: str  # A whole program, with the prompt.
    tokens: int
    is_cut_short: bool

    def record(self) -> dict[str, object]:
        """Return the line for a file of samples. human-eval reads its `completion`, and EvalPlus its `solution`."""
        is_appended = self.solution.startswith(self.task.prompt)  # Not if it was a conversation's answer.
        completion = self.solution.removeprefix(self.task.prompt) if is_appended else f"\n{self.solution}"
        return {"task_id": self.task.id, "completion": completion, "solution": self.solution}


def solve(
    generator: Generator, tasks: list[Task], settings: EvaluateSettings, on_progress: OnProgress
) -> list[TaskAnswer]:
    """Return `settings.samples` answers for each task, in the order of the tasks."""
    prompter = Prompter(generator)
    prompts = [
        prompter.chat([{"role": "user", "content": task.request}])
        if generator.traits.chat
        else prompter.code(Code(task.prompt))
        for task in tasks
    ]
    # Prompts of like length share a batch, which then needs little padding.
    by_length = sorted(range(len(tasks)), key=lambda index: len(prompts[index].request.ids))
    order = [index for index in by_length for _ in range(settings.samples)]
    answers: list[list[TaskAnswer]] = [[] for _ in tasks]
    set_seed(settings.seed)
    for start in range(0, len(order), settings.batch_size):
        on_progress(Progress(f"Asking {generator.files.id}", start, len(order), "answers"))
        batch = order[start : start + settings.batch_size]
        written = _answer_batch(generator, [tasks[n] for n in batch], [prompts[n] for n in batch], settings)
        for index, answer in zip(batch, written, strict=True):
            answers[index].append(answer)
    return [answer for of_task in answers for answer in of_task]


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that one of k answers passes, without bias (Chen et al., arXiv:2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _answer_batch(
    generator: Generator, tasks: list[Task], prompts: list[Prompt], settings: EvaluateSettings
) -> list[TaskAnswer]:
    """Return one answer to each task. A model that continues code is stopped once it has gone past the solution."""

    def python_of(row: int, ids: list[int], has_ended: bool = False) -> str:
        return tasks[row].prompt + read_reply(generator, prompts[row], Reply(ids, has_ended))

    def is_past_solution(row: int, ids: list[int]) -> bool:
        if generator.traits.chat:
            return False
        # SPy with a syntax error decodes only up to it. So first see whether the prompt's open blocks have closed.
        before = prompts[row].request.constraint.state
        if before and before.blocks:
            after = advance(before, generator.text_after(ids)[len(prompts[row].healed) :])
            if after and not after.blocks:
                return True
        return tasks[row].solution_in_code(python_of(row, ids)) is not None

    answers = []
    replies = generator.generate([prompt.request for prompt in prompts], settings, is_past_solution)
    for row, (task, reply) in enumerate(zip(tasks, replies, strict=True)):
        if generator.traits.chat:
            solution = task.solution_in_answer(read_reply(generator, prompts[row], reply))
        else:
            python = python_of(row, reply.ids, reply.has_ended)
            solution = task.solution_in_code(python) or python  # All of it, if nothing follows the solution.
        is_complete = reply.has_ended or is_past_solution(row, reply.ids)
        answers.append(TaskAnswer(task, solution, len(reply.ids), is_cut_short=not is_complete))
    return answers

"""From a prompt to the request that a model expects, and from its reply to Python."""

from codetune.encode.chat.templates import RejectedError
from codetune.encode.fim import Infiller, fim_format
from codetune.errors import CodetuneError
from codetune.inference.constraints import Constraint
from codetune.inference.generator import Generator, Reply, Request
from codetune.inference.sampling import Generation
from codetune.spy import decode_leniently
from codetune.spy.prefix_state import State, advance
from codetune.spy.prompts import Prompt, encode_prompt


def chat_request(generator: Generator, prompt: str, system: str | None = None) -> Request:
    """Training joined a template's last space, or an idiom's start, to the answer. So that is taken back."""
    turns = [("system", system), ("user", prompt)]
    try:
        ids = generator.chat.prompt(
            [{"role": role, "content": text} for role, text in turns if text is not None]
        )
    except RejectedError as error:
        raise CodetuneError(
            f"The model's chat template refuses this ({error}). Leave out --system."
        ) from error
    ends_in_space = len(ids) > 1 and generator.text_after(ids[-1:]) == " "
    kept = min(generator.before_open_idiom(ids), len(ids) - ends_in_space)
    return Request(ids[:kept], Constraint((generator.text_after(ids[kept:]),) if ids[kept:] else ()))


def read_answer(generator: Generator, request: Request, reply: Reply) -> Generation:
    answer = generator.text_after(reply.ids).removeprefix("".join(request.constraint.starts))
    return Generation(answer, generator.text_of(request.ids + reply.ids), len(reply.ids), _problem(reply))


def gap_request(generator: Generator, prefix: str, suffix: str) -> Request:
    if not fim_format(generator.tokenizer):
        raise CodetuneError(
            f"{generator.files.id} has no fill-in-the-middle tokens. Train it on shards made with --fim-rate."
        )
    return Request(Infiller(generator.tokenizer, generator.encoder).prompt(prefix, suffix), Constraint())


def _problem(reply: Reply) -> str | None:
    return (
        None
        if reply.has_ended
        else f"stopped after {len(reply.ids):,} tokens, by --max-new-tokens or the context"
    )


def code_request(generator: Generator, python: str, spy: bool = True) -> Request:
    """The prompt's last word or token is taken back, and the model must write its text again as it goes on.

    A text that ends in a newline or half a word is tokenized as no text in training was: there the newline
    and the next line's indentation are one token, and a lone newline means that the file ends.
    """
    spy = spy and generator.traits.spy
    try:
        prompt = encode_prompt(python) if spy else Prompt(python)
    except ValueError as error:
        raise CodetuneError(
            f"The prompt is not the start of a Python program ({error}). Put prose in a comment, or pass --no-spy."
        ) from error
    ids = generator.encoder.encode([prompt.spy])[0].tolist()
    whole, kept = generator.text_of(ids), len(ids)
    if whole[-1:].isascii():  # A token may hold half of another character.
        kept = min(max(kept - 1, 0), generator.before_open_idiom(ids))
        while kept and _may_merge(generator.text_of(ids[kept - 1 : kept + 1]), generator.text_of(ids[kept:])):
            kept -= 1
    read = generator.text_of(ids[:kept])
    starts = tuple(filter(None, (whole[len(read) :] + text for text in prompt.follows or [""])))
    state = advance(State(), read) if spy else None
    return Request(
        [*generator.encoder.bos, *ids[:kept]] or [generator.encoder.eos], Constraint(starts, state)
    )


def _may_merge(pair: str, rest: str) -> bool:
    """Whether two tokens lie in the prompt's last word or white space, which more text may cut differently."""
    return pair.isspace() or (pair.isascii() and pair.lstrip(" ").isalpha() and rest.isalpha())


def read_code(generator: Generator, request: Request, reply: Reply) -> Generation:
    raw = generator.encoder.reference.decode(request.ids + reply.ids, skip_special_tokens=True)
    text, problem = raw, _problem(reply)
    if generator.traits.spy:
        decoded = decode_leniently(raw)
        text = decoded.python
        if decoded.problem:
            problem = f"{problem or 'the model wrote broken SPy'}. In --raw, {decoded.problem}"
    return Generation(text, raw, len(reply.ids), problem)


def read_gap(generator: Generator, prefix: str, suffix: str, reply: Reply) -> Generation:
    middle = generator.text_after(reply.ids)
    return Generation(prefix + middle + suffix, middle, len(reply.ids), _problem(reply))

"""From a prompt to the request that a model expects, and from its reply to Python."""

from codetune.encode.chat.templates import RejectedError
from codetune.encode.fim import Infiller, sentinels_of
from codetune.errors import CodetuneError
from codetune.inference.constraints import Course
from codetune.inference.generator import Reply, Request, Speaker
from codetune.inference.sampling import Generation
from codetune.spy import decode_leniently
from codetune.spy.prefix_state import State, advance
from codetune.spy.prompts import Prompt, encode_prompt


def chat_request(speaker: Speaker, prompt: str, system: str | None = None) -> Request:
    """Training joined a template's last space, or an idiom's start, to the answer. So that is taken back."""
    turns = [("system", system), ("user", prompt)]
    try:
        ids = speaker.chat.prompt(
            [{"role": role, "content": text} for role, text in turns if text is not None]
        )
    except RejectedError as error:
        raise CodetuneError(
            f"The model's chat template refuses this ({error}). Leave out --system."
        ) from error
    ends_in_space = len(ids) > 1 and speaker.text_after(ids[-1:]) == " "
    kept = min(speaker.before_open_idiom(ids), len(ids) - ends_in_space)
    return Request(ids[:kept], Course((speaker.text_after(ids[kept:]),) if ids[kept:] else ()))


def read_answer(speaker: Speaker, request: Request, reply: Reply) -> Generation:
    answer = speaker.text_after(reply.ids).removeprefix("".join(request.course.starts))
    return Generation(answer, speaker.text_of(request.ids + reply.ids), len(reply.ids), _problem(reply))


def gap_request(speaker: Speaker, prefix: str, suffix: str) -> Request:
    if not sentinels_of(speaker.tokenizer):
        raise CodetuneError(
            f"{speaker.files.id} has no fill-in-the-middle tokens. Train it on shards made with --fim-rate."
        )
    return Request(Infiller(speaker.tokenizer, speaker.encoder).prompt(prefix, suffix), Course())


def _problem(reply: Reply) -> str | None:
    return (
        None
        if reply.has_ended
        else f"stopped after {len(reply.ids):,} tokens, by --max-new-tokens or the context"
    )


def code_request(speaker: Speaker, python: str) -> Request:
    """The prompt's last word or token is taken back, and the model must write its text again as it goes on.

    A text that ends in a newline or half a word is tokenized as no text in training was: there the newline
    and the next line's indentation are one token, and a lone newline means that the file ends.
    """
    try:
        prompt = encode_prompt(python) if speaker.dialect.spy else Prompt(python)
    except ValueError as error:
        raise CodetuneError(
            f"The prompt is not the start of a Python program ({error}). Put prose in a comment, or pass --no-spy."
        ) from error
    ids = speaker.encoder.encode([prompt.spy])[0].tolist()
    whole, kept = speaker.text_of(ids), len(ids)
    if whole[-1:].isascii():  # A token may hold half of another character.
        kept = min(max(kept - 1, 0), speaker.before_open_idiom(ids))
        while kept and _may_merge(speaker.text_of(ids[kept - 1 : kept + 1]), speaker.text_of(ids[kept:])):
            kept -= 1
    read = speaker.text_of(ids[:kept])
    starts = tuple(filter(None, (whole[len(read) :] + text for text in prompt.follows or [""])))
    state = advance(State(), read) if speaker.dialect.spy else None
    return Request([*speaker.encoder.bos, *ids[:kept]] or [speaker.encoder.eos], Course(starts, state))


def _may_merge(pair: str, rest: str) -> bool:
    """Whether two tokens lie in the prompt's last word or white space, which more text may cut differently."""
    return pair.isspace() or (pair.isascii() and pair.lstrip(" ").isalpha() and rest.isalpha())


def read_code(speaker: Speaker, request: Request, reply: Reply) -> Generation:
    raw = speaker.encoder.reference.decode(request.ids + reply.ids, skip_special_tokens=True)
    text, problem = raw, _problem(reply)
    if speaker.dialect.spy:
        decoded = decode_leniently(raw)
        text = decoded.python
        if decoded.problem:
            problem = f"{problem or 'the model wrote broken SPy'}. In --raw, {decoded.problem}"
    return Generation(text, raw, len(reply.ids), problem)


def read_gap(speaker: Speaker, prefix: str, suffix: str, reply: Reply) -> Generation:
    middle = speaker.text_after(reply.ids)
    return Generation(prefix + middle + suffix, middle, len(reply.ids), _problem(reply))

"""Greedy decoding, sampling and beam search. Each gives the new tokens of every sequence, and drops rows that end."""

from collections.abc import Callable

import numpy as np

from graphopt.runtime.generating.rules import Rules, drawn, highest
from graphopt.runtime.generating.sessions import Session

Listener = Callable[[np.ndarray], None]  # is told each step's tokens


def _with_room(prompts: np.ndarray, rules: Rules) -> np.ndarray:
    history = np.empty((len(prompts), rules.end), np.int64)
    history[:, : rules.prompt_length] = prompts
    return history


def one_by_one(session: Session, prompts: np.ndarray, rules: Rules, listener: Listener | None) -> list[np.ndarray]:
    settings, first, scores = rules.settings, rules.prompt_length, session.scores
    parents = np.arange(len(prompts)).repeat(settings.breadth) if settings.breadth > 1 else None
    if parents is not None:
        prompts, scores = prompts[parents], scores[parents]
    history, live, ends = _with_room(prompts, rules), np.arange(count := len(prompts)), set(settings.eos_token_id)
    random = np.random.default_rng(settings.seed) if settings.do_sample else None
    written = [history[0, :0]] * count
    for length in range(first, rules.end):
        rules(scores, history[:, :length])
        history[:, length] = tokens = (
            drawn(scores, settings, random.random(count)[live]) if random else scores.argmax(1)
        )
        if listener:
            told = np.full(count, settings.padding)
            told[live] = tokens
            listener(told)
        if length + 1 == rules.end or not ends.isdisjoint(tokens.tolist()):
            goes_on = [token not in ends and length + 1 < rules.end for token in tokens.tolist()]
            for row in (row for row, is_going in enumerate(goes_on) if not is_going):
                written[live[row]] = history[row, first : length + 1].copy()
            if not len(kept := np.array(goes_on).nonzero()[0]):
                break
            history[: len(kept), : length + 1] = history[kept, : length + 1]
            history, live, tokens = history[: len(kept)], live[kept], tokens[kept]
            parents = kept if parents is None else parents[kept]
        scores, parents = session.advance(tokens, parents), None
    return written


def beam_search(session: Session, prompts: np.ndarray, rules: Rules) -> list[np.ndarray]:
    settings, first, scores = rules.settings, rules.prompt_length, session.scores
    beams, penalty = settings.num_beams, settings.length_penalty
    history, live, totals = prompts, np.arange(len(prompts)), np.zeros(len(prompts), np.float32)
    finished: list[list[tuple[float, np.ndarray]]] = [[] for _ in prompts]  # the best first
    for new in range(1, rules.end - first + 1):
        totals, parents, tokens = _continuations(scores, history, totals, len(live), rules)
        is_last = first + new == rules.end
        ends = np.isin(tokens, settings.eos_token_id) | is_last
        for row, rank in zip(*np.nonzero((ends & (np.isfinite(totals) | is_last))[:, :beams])):
            found, sequence = finished[live[row]], np.append(history[parents[row, rank], first:], tokens[row, rank])
            found[:] = sorted([*found, (totals[row, rank] / new**penalty, sequence)], key=lambda x: -x[0])[:beams]
        chosen = np.arange(len(live))[:, None], ends.argsort(axis=1, stable=True)[:, :beams]
        totals, parents, tokens = np.where(ends, -np.inf, totals)[chosen], parents[chosen], tokens[chosen]
        hoped = (
            totals[:, 0] / (rules.end - first if settings.early_stopping == "never" and penalty > 0 else new) ** penalty
        )
        goes_on = [
            len(finished[prompt]) < beams or (settings.early_stopping is not True and best > finished[prompt][-1][0])
            for prompt, best in zip(live, hoped)
        ]
        if is_last or not any(goes_on):
            break
        live, totals = live[goes_on], totals[goes_on].ravel()
        parents, tokens = parents[goes_on].ravel(), tokens[goes_on].ravel()
        history, scores = np.column_stack([history[parents], tokens]), session.advance(tokens, parents)
    return [sequence for found in finished for _, sequence in found[: settings.num_return_sequences]]


def _continuations(
    scores: np.ndarray, history: np.ndarray, totals: np.ndarray, prompts: int, rules: Rules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each prompt's best, as their totals, rows and tokens. There are enough to fill the beams however many end."""
    count = max(2, 1 + len(rules.settings.eos_token_id)) * rules.settings.num_beams
    scores -= scores.max(1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(1, keepdims=True))
    rules(scores, history)
    gains, tokens = highest(scores, count)
    totals, places = highest((gains + totals[:, None]).reshape(prompts, -1), count)
    places = places + np.arange(prompts)[:, None] * (tokens.size // prompts)
    return totals, places // tokens.shape[1], tokens.ravel()[places]

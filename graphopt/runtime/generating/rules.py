"""What changes the scores before a token is chosen, and how one is drawn."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphopt.runtime.generating.settings import Settings

ABSENT = -1  # in a history, where a prompt had padding


class Rules:
    """Lengths count a prompt's padding, as Hugging Face's do."""

    def __init__(self, settings: Settings, prompt_length: int, end: int) -> None:
        self.settings, self.prompt_length, self.end = settings, prompt_length, end
        fewest = settings.min_new_tokens
        self._shortest = settings.min_length if fewest is None else prompt_length + fewest
        self._beginning = prompt_length + (prompt_length == 1 and bool(settings.forced_bos_token_id))
        self._words = [word for word in settings.bad_words_ids if word[1:] or word[0] not in settings.eos_token_id]

    def __call__(self, scores: np.ndarray, history: np.ndarray) -> None:
        """In place. `history` has each row's tokens so far."""
        settings, length = self.settings, history.shape[1]
        if (penalty := settings.repetition_penalty) != 1:
            rows, columns = np.nonzero(history != ABSENT)
            old = scores[used := (rows, history[rows, columns])]
            scores[used] = np.where(old < 0, old * penalty, old / penalty)
        if 0 < (size := settings.no_repeat_ngram_size) <= length:
            windows = sliding_window_view(history, size, 1)
            repeats = (windows[..., :-1] == history[:, None, length + 1 - size :]).all(2) & (windows[..., 0] != ABSENT)
            scores[np.nonzero(repeats)[0], windows[..., -1][repeats]] = -np.inf
        for *before, last in (word for word in self._words if len(word) - 1 <= length):
            scores[(history[:, length - len(before) :] == before).all(1), last] = -np.inf
        if length < self._shortest:
            scores[:, settings.eos_token_id] = -np.inf
        for forced, place in (settings.forced_bos_token_id, 1), (settings.forced_eos_token_id, self.end - 1):
            if forced and length == place:
                scores[:], scores[:, forced] = -np.inf, 0
        if settings.suppress_tokens:
            scores[:, settings.suppress_tokens] = -np.inf
        if settings.begin_suppress_tokens and length == self._beginning:
            scores[:, settings.begin_suppress_tokens] = -np.inf


def highest(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest scores, in order, and their columns."""
    rows, count = np.arange(len(scores))[:, None], min(count, scores.shape[1])
    columns = np.argpartition(scores, -count, 1)[:, -count:]
    columns = columns[rows, np.lexsort((columns, -scores[rows, columns]))]
    return scores[rows, columns], columns


def drawn(scores: np.ndarray, settings: Settings, chances: np.ndarray) -> np.ndarray:
    """A token for each row, from a number from 0 to 1 for each."""
    if is_cut := settings.top_k or settings.top_p < 1:
        scores, columns = highest(scores, settings.top_k or scores.shape[1])
    weights = np.exp((scores - scores.max(1, keepdims=True)) / settings.temperature).astype(np.float64)
    if settings.top_p < 1:
        totals = weights.cumsum(1)
        weights[:, 1:][totals[:, :-1] >= settings.top_p * totals[:, -1:]] = 0
    totals = np.where(weights < settings.min_p, 0, weights).cumsum(1)
    chosen = (totals <= chances[:, None] * totals[:, -1:]).sum(1)
    return columns[np.arange(len(chosen)), chosen] if is_cut else chosen

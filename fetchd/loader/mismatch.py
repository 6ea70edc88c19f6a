"""Says in a few lines why a checkpoint does not fit, and which keywords would make it fit.

Each suggestion has passed the checks that the load itself makes, bar a module's own load hooks.
"""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fetchd.errors import MismatchError
from fetchd.loader.matching import Findings, Rules, examine, offers
from fetchd.loader.naming import Guess, as_code, globs_for, guesses
from fetchd.loader.reader import WeightsFile
from fetchd.loader.receiver import ModelTensors, Pairing, pair_by_name
from fetchd.model.request import Selection
from fetchd.model.tensors import StoredTensor
from fetchd.wording import clipped, counted, examples

_MAX_PROBLEMS, _MAX_CHOICES = 3, 3
_MAX_SENTENCE, _MAX_CODE = 400, 800
_USUAL_HEAD = 6  # Tensors. A checkpoint that lacks many more is of another model.


def mismatch_error(
    file: WeightsFile, stored: list[StoredTensor], pairing: Pairing, rules: Rules, found: Findings
) -> MismatchError:
    source, target = file.entry.source, pairing.target
    state = "its own hooks may have changed" if pairing.has_touched else "is unchanged"
    parts = [f"{source} does not fit the target, which {state}."]
    advice, suggestion = "", None
    if found.missing or found.matches_nothing:
        advice, suggestion = _Adviser(file, stored, target, rules).advise()
    if found.matches_nothing and not advice:
        parts.append("No name matches; prefix= or rename= can map one naming to the other.")
    parts += _first_of(found.problems)
    if rules.strict or found.matches_nothing:
        parts += _listed("Missing from the checkpoint", found.missing, len(target.tensors))
        parts += _listed("Not in the target", found.unexpected, len(stored))
    if not suggestion:
        title = "Would be left on the meta device, so build them on a real one"
        parts += _listed(title, found.on_meta, len(target.tensors))
    if not advice and found.allows(replace(rules, strict=False)):
        advice = f"With strict=False, {counted(len(found.sources), 'tensor')} would load."
    error = MismatchError(" ".join([*parts, advice]).strip(), url=source)
    error.missing, error.unexpected = found.missing, found.unexpected
    error.problems, error.on_meta, error.suggestion = found.problems, found.on_meta, suggestion
    return error


def _listed(title: str, names: list[str], total: int) -> list[str]:
    return [f"{title} ({len(names):,} of {total:,}): {examples(names)}."] if names else []


def _first_of(problems: list[str]) -> list[str]:
    rest = len(problems) - _MAX_PROBLEMS
    more = [f"The error's `problems` has {rest:,} more."] if rest > 0 else []
    return [*(clipped(each, _MAX_SENTENCE) for each in problems[:_MAX_PROBLEMS]), *more]


@dataclass(frozen=True)
class _Adviser:
    file: WeightsFile
    stored: list[StoredTensor]
    target: ModelTensors
    rules: Rules

    def advise(self) -> tuple[str, dict[str, Any] | None]:
        """Some sentences, and the keywords if exactly one choice of them makes the load succeed."""
        best = self._best_guesses()
        fitting = {guess: keywords for guess in best if (keywords := self._maybe_keywords(guess))}
        codes = [as_code(keywords, guess) for guess, keywords in fitting.items()]
        if not best or any(len(code) > _MAX_CODE for code in codes):
            return "", None
        if len(fitting) > 1:
            return f"It would fit with {' or with '.join(codes)}. Choose the part you mean.", None
        guess = next(iter(fitting), best[0])
        found = self._findings(self._rules_for(guess))
        if not fitting:
            code = clipped(as_code(self._naming(guess), guess), _MAX_CODE)
            absent = f"It still lacks {examples(found.missing or found.on_meta)}."
            left = _first_of(found.problems) or [absent]
            return f"More names would match with {code}, but: {' '.join(left)}", None
        costs = [f"skips {examples(found.unexpected)}"] * bool(found.unexpected)
        costs += [f"loads nothing into {examples(found.missing)}"] * bool(found.missing)
        cost = f" (that {', and '.join(costs)})" if costs else ""
        return f"To make it fit{cost}, pass: {codes[0]}", fitting[guess]

    def _best_guesses(self) -> list[Guess]:
        """The simplest of those that fill most of the target, and more than the caller's rules."""
        names = [tensor.name for tensor in self.stored]
        renamed = [new for new in map(self.rules.rename, names) if new is not None]
        wanted = list(filter(self.rules.keeps, self.target.tensors))
        tried = dict.fromkeys([*guesses(renamed, wanted), *guesses(names, wanted)])
        scores = {each: (self._matched(self._rules_for(each)), -len(each.edits)) for each in tried}
        top = max(scores.values())
        if top[0] <= self._matched(self.rules) or 2 * top[0] < len(wanted):
            return []
        return [guess for guess, score in scores.items() if score == top][:_MAX_CHOICES]

    def _maybe_keywords(self, guess: Guess) -> dict[str, Any] | None:
        rules, keywords = self._rules_for(guess), self._naming(guess)
        found = self._findings(rules)
        if found.allows(rules):
            return keywords
        lacks_much = len(found.missing) > max(_USUAL_HEAD, len(self.target.tensors) // 10)
        if lacks_much or not found.allows(replace(rules, strict=False)):
            return None
        loaded = [*found.sources, *(tensor.name for tensor in found.sources.values())]
        if globs := globs_for([*found.unexpected, *found.missing], loaded):
            ignoring = replace(rules, keeps=Selection(exclude=tuple(globs)).matcher())
            again = self._findings(ignoring)
            if again.allows(ignoring) and again.sources == found.sources:
                return keywords | {"ignore": globs}
        return keywords | {"strict": False}

    def _naming(self, guess: Guess) -> dict[str, Any]:
        prefix = {"prefix": guess.prefix} if guess.prefix or self.rules.prefix else {}
        return prefix | ({"rename": guess.rename} if guess.edits else {})

    def _rules_for(self, guess: Guess) -> Rules:
        return replace(self.rules, **self._naming(guess))

    def _matched(self, rules: Rules) -> int:
        return len(offers(self.stored, self.target, rules)[0].keys() & self.target.tensors.keys())

    def _findings(self, rules: Rules) -> Findings:
        offered, clashes = offers(self.stored, self.target, rules)
        return examine(self.file, pair_by_name(offered, self.target), rules, clashes)

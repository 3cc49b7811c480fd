"""How the probe, `parity` and `check` hold an engine to the model's own forward pass.

The model scores forced tokens twice: in its dtype, and in float32. The spread between those two is
what rounding does to this model on this machine, and an engine may stray only a few times as far.
`parity` has one answer, often too short to measure that on, so it allows a fixed gap instead.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vlm_demo.backends.contract import Request
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.jobs import scored_token
from vlm_demo.backends.local.machine.devices import portable_attention
from vlm_demo.backends.local.reference import resized
from vlm_demo.core.errors import ModelError
from vlm_demo.core.events import Token

LISTED = 50  # alternatives to ask for, so that one side's likeliest are found among the other's
TOP = 5  # that `parity` compares and shows, and that every server can give

_COMPARED = 20
_LEAST_STEPS = 8  # over which noise is measured; the prompt's last tokens make up the number
# Engines add and round in another order, which gives noise of the same size but not the same noise.
_NOISE_FACTOR = 2.5
# In nats. docs/performance.md has the gaps seen on real weights; that for int4 is an estimate.
_MOST_ROUNDING = {"float32": 0.001, "float16": 0.2, "bfloat16": 1.5}
_QUANTISING = {"none": 0.0, "int8": 1.5, "int4": 4.0}
_SPREAD_SHARE = 2 / 3  # of a largest gap, at most
_HALVES = (torch.float16, torch.bfloat16)


class Mismatch(ModelError):
    """An answer is not what it should be, and the message says how."""


@dataclass(frozen=True)
class TokenPair:
    """The same token on both sides, each with its own alternatives, likeliest first."""

    reference: Token
    other: Token

    @property
    def gap(self) -> float:
        """The largest difference in log-probability."""
        return max(map(abs, self.differences(TOP)), default=0.0)

    @property
    def spread(self) -> float:
        """The root mean square of many differences, which chance moves far less than the gap."""
        return math.sqrt(fmean([each**2 for each in self.differences(_COMPARED)] or [0]))

    @property
    def same_choice(self) -> bool:
        return self.reference.alternatives[0].id == self.other.alternatives[0].id

    def differences(self, count: int) -> list[float]:
        """Over each side's likeliest, paired by token, so a near-tie that flips costs little."""
        sides = self.reference, self.other
        likeliest = {token.id for side in sides for token in side.alternatives[:count]}
        return [_score(self.reference, each) - _score(self.other, each) for each in likeliest]


def _score(chosen: Token, token_id: int) -> float:
    """A token that is not listed scores at most what the last one does."""
    listed = (token for token in chosen.alternatives if token.id == token_id)
    return next(listed, chosen.alternatives[-1]).logprob


def allowed_gap(dtype: str, quantize: str = "none") -> float:
    return _MOST_ROUNDING[dtype] + _QUANTISING[quantize]


def allowed_spread(dtype: str, noise: float) -> float:
    return min(_MOST_ROUNDING[dtype], _NOISE_FACTOR * noise + _MOST_ROUNDING["float32"])


def _own_inputs(model: Any, family: Family, request: Request) -> Mapping[str, Any]:
    prompt = family.prompt(request)
    features = [family.encode(model, view) for view in prompt.views if family.tuned]
    return family.model_inputs(model, prompt, features)


@dataclass(frozen=True)
class Yardstick:
    expected: Sequence[tuple[Request, list[Token]]]  # in float32
    noise: float
    tolerance: float

    @classmethod
    def measure(
        cls,
        model: Any,
        family: Family,
        requests: Sequence[Request],
        inputs_for: Callable[[Any, Family, Request], Mapping[str, Any]] = _own_inputs,
    ) -> "Yardstick":
        """Leaves the model as it was."""

        def score_all() -> list[list[Token]]:
            return [
                _forward(model, family, inputs_for(model, family, request), request.forced_tokens)
                for request in requests
            ]

        dtype = str(model.dtype).removeprefix("torch.")
        with torch.no_grad(), portable_attention(model):
            rounded = exact = score_all()
            if dtype != "float32":
                with _InFloat32():
                    exact = score_all()
        pairs = zip(exact, rounded, strict=True)
        noise = _worst([step for pair in pairs for step in map(TokenPair, *pair)])
        # Or a device that multiplies wrongly would earn itself a tolerance that passes anything.
        if not noise <= allowed_gap(dtype):
            raise Mismatch(f"{dtype} is {noise:.2g} from float32, more than rounding explains")
        expected = [(r, t[-len(r.forced_tokens) :]) for r, t in zip(requests, exact, strict=True)]
        return cls(expected, noise, allowed_spread(dtype, noise))

    def allowing(self, quantize: str) -> "Yardstick":
        return replace(self, tolerance=self.tolerance + _SPREAD_SHARE * _QUANTISING[quantize])

    def steps(self, request: Request, tokens: Sequence[Token]) -> list[TokenPair]:
        if tuple(token.id for token in tokens) != request.forced_tokens:
            raise Mismatch("did not repeat the tokens that it was given")
        expected = next(answer for asked, answer in self.expected if asked is request)
        return list(map(TokenPair, expected, tokens))

    def judge(self, *answers: tuple[Request, Sequence[Token]]) -> str:
        """Describes the worst step, or raises if that is past the tolerance."""
        spread = _worst([step for answer in answers for step in self.steps(*answer)])
        verdict = f"spread {spread:.2g}, tolerance {self.tolerance:.2g}"
        if not spread <= self.tolerance:
            raise Mismatch(verdict)
        return verdict


def _worst(steps: Sequence[TokenPair]) -> float:
    return float(torch.tensor([step.spread for step in steps]).max())  # Python's would skip a NaN


def _forward(
    model: Any, family: Family, inputs: Mapping[str, Any], forced: Sequence[int]
) -> list[Token]:
    """One pass over the prompt and the answer together, with no cache and no `generate`."""
    prompt = inputs["input_ids"][0].tolist()
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id or model.config.bos_token_id
        key, token_ids = "decoder_input_ids", [start, *forced]
    else:
        key, token_ids = "input_ids", [*prompt, *forced]
        inputs = resized(inputs, len(token_ids) - 1)
        if family.looks_ahead and "token_type_ids" in inputs:
            inputs["token_type_ids"][:, len(prompt) :] = 1  # an answer's tokens do not
    steps = min(max(len(forced), _LEAST_STEPS), len(token_ids) - 1)
    fed = torch.tensor([token_ids[:-1]], device=model.device)
    # A placeholder in the answer would be counted as a picture's, so only the embedding sees it.
    stray = torch.isin(fed, fed.new_tensor(list(family.feature_tokens)))
    stray[:, : len(prompt) if key == "input_ids" else None] = False

    def restore(_table: Any, given: tuple[Tensor, ...]) -> Tensor | None:
        return fed.where(stray, given[0]) if given[0].shape == fed.shape else None

    inputs = {**inputs, key: fed.masked_fill(stray, prompt[-1])}
    try:
        with model.get_input_embeddings().register_forward_pre_hook(restore):
            logits = model(**inputs, use_cache=False, logits_to_keep=steps).logits[0, -steps:]
    finally:
        family.reset(model)
    return [
        scored_token(family.vocabulary, token_id, row.float().log_softmax(-1).cpu(), LISTED)
        for token_id, row in zip(token_ids[-steps:], logits, strict=True)
    ]


class _InFloat32(TorchFunctionMode):
    """Runs a model in float32 on this thread. A weight is widened only while it is in use."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = (*args, *kwargs.values())
        mixed = any(isinstance(each, Tensor) and each.dtype == torch.float32 for each in given)

        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if mixed and value.dtype in _HALVES else value
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

        result = func(*map(widened, args), **{key: widened(each) for key, each in kwargs.items()})
        return result.float() if func is functional.embedding else result

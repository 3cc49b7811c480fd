"""What all families share: a request becomes a prompt, and a prompt becomes model inputs.

Servers need the families' traits too, so torch is imported only where it is used.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from PIL import Image

from vlm_demo.backends.contract import (
    Clip,
    Part,
    Picture,
    Prepared,
    PromptTurn,
    Request,
    Scaled,
    Size,
)
from vlm_demo.backends.families.sizing import Sizing, distinct_details, frames_within
from vlm_demo.backends.families.template import Kind, Message, Slot, Template
from vlm_demo.backends.families.vocabulary import Vocabulary
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.options import Detail

if TYPE_CHECKING:
    import torch

_REMEMBERED_LAYOUTS = 256  # fitting a conversation asks for each one many times


@dataclass(frozen=True)
class Traits:
    """What is known of a family without its files. A local checkpoint's own sizes come first."""

    title: str
    spelling: str = ""  # a pattern for a served model's name, without punctuation but for colons
    sizing: Sizing = field(default_factory=Sizing)
    model_type: str = ""  # in config.json
    implementation: type[Family] | None = None  # None: the generic one
    single_picture: bool = False  # trained on one picture a conversation, so it blends several
    tiles_only_alone: bool = False  # its processor gives each of several pictures one tile
    context_tokens: int | None = None  # where it is short
    frame_limit: int = 8  # of one video
    gives_boxes: bool = False
    box_extent: int | None = None  # what they call the canvas's far edge; None counts its pixels
    is_llava: bool = False  # to the clients and servers that treat LLaVA apart
    vicuna_prompt: bool = False  # trained with Vicuna's system prompt, which its template lacks
    gpu_default: bool = False  # on CUDA, its largest catalog entry that fits is the default model
    small: bool = False  # made for a CPU, at the cost of its answers
    rival: str = "LLaVA"  # how the titles begin of those that Compare first offers beside it
    # Why `auto` does not trust it with a page. Said of the family: nobody has measured a fine-tune.
    weakness: str | None = "is not known to transcribe well"


@dataclass(frozen=True)
class Timing:
    """When a video's frames were taken."""

    times_s: tuple[float, ...]
    duration_s: float

    def metadata(self) -> Any:
        """Processors derive times from frame numbers, so number the frames by the millisecond."""
        from transformers.video_utils import VideoMetadata

        return VideoMetadata(
            total_num_frames=round(self.duration_s * 1000),
            fps=1000,
            duration=self.duration_s,
            frames_indices=[round(time_s * 1000) for time_s in self.times_s],
        )


@dataclass(frozen=True)
class Layout:
    """How one picture or video goes to the model, worked out without its pixels."""

    given: Scaled  # as handed to the processor
    seen: Scaled  # after the processor's own scaling
    tokens: str  # what replaces its placeholder
    timing: Timing | None = None  # None for a picture
    options: dict[str, Any] = field(default_factory=dict)  # for the processor
    rows: dict[str, Any] = field(default_factory=dict)  # its entry in each argument of `generate`


@dataclass(frozen=True)
class View:
    """What the vision tower reads in one go: a picture, or the frames of a native video."""

    kind: Kind
    label: str
    images: tuple[Image.Image, ...]
    layout: Layout

    def drawn(self) -> list[Image.Image]:
        given = self.layout.given
        return [i if i.size == given.size == given.canvas else given.draw(i) for i in self.images]


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    views: tuple[View, ...]
    beside: dict[str, Any]  # what the model needs with the tokens, such as their types


@dataclass(frozen=True)
class Features:
    kind: Kind  # of the placeholder tokens that they fill
    embeddings: torch.Tensor  # (tokens, width)
    per_layer: tuple[torch.Tensor, ...] = ()  # added inside the first layers, by Qwen3-VL

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.embeddings, *self.per_layer))


class Family(ABC):
    """Holds no weights and changes nothing once made, so any thread may use it."""

    tuned = False  # whether `model_inputs` takes the views' features, and not their pixels
    tiled = False  # whether its tower takes a batch of tiles, and reads each by itself

    def __init__(self, traits: Traits, processor: Any, config: Any, context_limit: int) -> None:
        self.traits = traits
        self.processor = processor
        self.config = config
        self.title, self.single_picture = traits.title, traits.single_picture
        self.continues = not config.is_encoder_decoder  # whose answer is no part of its prompt
        text = config.get_text_config()
        # As in PaliGemma, where each of a prompt's tokens sees those that follow it too.
        self.looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
        own_context = getattr(text, "max_position_embeddings", None)
        self.context_tokens: int = min(own_context or context_limit, context_limit)
        self._template = Template(processor)
        self.takes_video = "video" in self._template.placeholders
        self.vocabulary = Vocabulary(processor, self._template.sample)
        self.end_of_turn = self.vocabulary.leading_control(self._template.after_answer)
        self.before_answer = self._template.before_answer  # the space after "Assistant:"
        ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
        # The tokens whose embeddings the vision tower's features replace.
        self.feature_tokens = self.vocabulary.added(ids)
        self._layout = lru_cache(_REMEMBERED_LAYOUTS)(self._lay_out)
        self._check_pictures_arrive()

    @cached_property
    def encodes_views(self) -> bool:
        """Whether `encode` and `places` may stand in for the model's own reading of pictures."""
        return True

    @cached_property
    def details(self) -> tuple[Detail, ...]:
        return distinct_details(lambda size, detail: self._layout(size, detail, None).seen)

    @cached_property
    def max_frames(self) -> int:
        frame = Clip((Image.new("1", (1920, 1080)),), (0.0,), 1.0)
        try:
            [view] = (piece for piece in self._pieces(frame, "high") if isinstance(piece, View))
        except InputError:
            return 1  # enough to be refused
        cost = len(self.vocabulary.encode(view.layout.tokens))
        return frames_within(self.context_tokens, max(1, cost), self.traits.frame_limit)

    @cached_property
    def preprocessing(self) -> str:
        """The processor's settings for pictures and videos, which its features depend on."""
        parts = (self.processor.image_processor, getattr(self.processor, "video_processor", None))
        return "".join(part.to_json_string() for part in parts if part is not None)

    def prepare(self, request: Request) -> Prepared:
        prompt = self.prompt(request)
        shapes = tuple(view.layout.seen for view in prompt.views for _ in view.images)
        return Prepared(self.vocabulary.printable(prompt.text), len(prompt.token_ids), shapes)

    def prompt(self, request: Request) -> Prompt:
        """Everything about the model's input but the pixels."""
        if not request.turns:
            raise InputError("The conversation is empty; ask a question.")
        if request.answer_prefix and not self.continues:
            raise InputError(f"{self.title} cannot continue an answer; end with a question.")
        messages: list[Message] = []
        views: list[View] = []
        for turn in request.turns:
            pieces = [p for part in turn.parts for p in self._pieces(part, request.detail)]
            messages.append(
                (turn.role, [p if isinstance(p, str) else Slot(p.kind) for p in pieces])
            )
            views += [piece for piece in pieces if isinstance(piece, View)]
        # Or a schema's JSON and a started answer would stand inside the model's thoughts.
        may_think = not (request.sampling.json_schema or request.sampling.regex)
        may_think = may_think and not request.answer_prefix
        text = self._template.render(messages, self.vocabulary.disarm, may_think)
        if request.answer_prefix:
            text += self.before_answer + self.vocabulary.disarm(request.answer_prefix)
        return self._tokenise(text, tuple(views))

    def places(self, prompt: Prompt) -> list[list[int]]:
        """For each view, where the tokens are that its features replace."""
        free = {
            token: iter([i for i, found in enumerate(prompt.token_ids) if found == token_id])
            for token_id, token in self.feature_tokens.items()
        }
        return [
            [i for token in free for i in islice(free[token], view.layout.tokens.count(token))]
            for view in prompt.views
        ]

    def text_inputs(self, prompt: Prompt) -> dict[str, torch.Tensor]:
        """The arguments for `generate` that need no pixels, on the CPU."""
        import torch

        input_ids = torch.tensor([prompt.token_ids])
        beside = {name: torch.as_tensor(values) for name, values in prompt.beside.items()}
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **beside}

    def positions(self, model: Any, prompt: Prompt) -> torch.Tensor:
        """As the rotary embedding takes them: (1, tokens), or (axes, 1, tokens)."""
        import torch

        if own := getattr(model.base_model, "get_rope_index", None):
            return own(**_taken_by(own, self.text_inputs(prompt)))[0]
        return torch.arange(len(prompt.token_ids))[None]

    def reset(self, model: Any) -> None:
        """Clear the position that a generation leaves on the model object."""
        if hasattr(model.base_model, "rope_deltas"):
            model.base_model.rope_deltas = None

    def encode(self, model: Any, view: View) -> Features:
        """Run the vision tower on one view."""
        import torch

        inputs = self._tower_inputs(view).to(device=model.device, dtype=model.dtype)
        kind: Kind = "video" if "pixel_values_videos" in inputs else "image"
        tower = getattr(model.base_model, f"get_{kind}_features")
        output = tower(**_taken_by(tower, inputs), return_dict=True)
        embeddings = [each.reshape(-1, each.shape[-1]) for each in output.pooler_output]
        per_layer = tuple(torch.cat(list(f)) for f in output.get("deepstack_features") or ())
        return Features(kind, torch.cat(embeddings), per_layer)

    @abstractmethod
    def model_inputs(
        self, model: Any, prompt: Prompt, features: Sequence[Features]
    ) -> dict[str, Any]:
        """Arguments for `generate`. A tuned family needs the features of the prompt's views."""

    @abstractmethod
    def _lay_out(self, size: Size, detail: Detail, timing: Timing | None) -> Layout:
        """The same however many other pictures the conversation holds."""

    @abstractmethod
    def _tokenise(self, text: str, views: tuple[View, ...]) -> Prompt:
        """`text` has one placeholder for each view."""

    @abstractmethod
    def _tower_inputs(self, view: View) -> Any: ...

    def _pieces(self, part: Part, detail: Detail) -> Iterator[str | View]:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Picture):
            layout = self._layout(part.image.size, detail, None)
            yield View("image", part.label, (part.image,), layout)
        elif not part.frames:
            raise InputError(f"There are no frames in {part.label}; choose another video.")
        elif self.takes_video:
            timing = Timing(part.times_s, part.duration_s)
            layout = self._layout(part.frames[0].size, detail, timing)
            yield View("video", part.label, part.frames, layout)
        else:
            yield from self._instead_of_video(part)

    def _instead_of_video(self, clip: Clip) -> Iterator[str | View]:
        raise InputError(
            f"{self.title} models take no video, so {clip.label} cannot be shown; send stills"
            " from it, or choose a model that does, such as a Qwen-VL."
        )

    def _frame_count(self, timing: Timing | None) -> int:
        """Some models read frames in pairs, and their processors refuse a single one."""
        if timing is None:
            return 1
        group = getattr(self.processor.video_processor, "temporal_patch_size", None) or 1
        return math.ceil(len(timing.times_s) / group) * group

    def _frames(self, view: View) -> list[Image.Image]:
        frames = view.drawn()
        return frames + frames[-1:] * (self._frame_count(view.layout.timing) - len(frames))

    def _check_pictures_arrive(self) -> None:
        turn = PromptTurn("user", (Picture(Image.new("1", (224, 224))), "?"))
        try:
            arrives = any(self.places(self.prompt(Request((turn,), "low"))))
        except InputError as error:
            problem = f" ({str(error).rstrip('.')})"
        else:
            if arrives or "image" in self._template.placeholders or not self.feature_tokens:
                return
            problem = ""
        raise UnusableModelError(
            f"The checkpoint has no chat template that places pictures{problem}; copy"
            " chat_template.jinja or chat_template.json from its base model."
        )


def _taken_by(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the arguments that the function names."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}

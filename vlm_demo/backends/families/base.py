"""What all families share: a request becomes a prompt, and a prompt becomes model inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from PIL import Image
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.video_utils import VideoMetadata

from vlm_demo.backends.contract import Clip, Part, Picture, Prepared, Request, Scaled, Size
from vlm_demo.backends.families.sizing import distinct_details, redraw
from vlm_demo.backends.families.table import Traits, frames_within
from vlm_demo.backends.families.template import Kind, Message, Slot, Template
from vlm_demo.backends.families.vocabulary import Vocabulary
from vlm_demo.core.errors import InputError
from vlm_demo.core.options import Detail


@dataclass(frozen=True)
class Layout:
    """How one picture or video goes to the model, worked out from its size alone."""

    given: Scaled  # as handed to the processor
    seen: Scaled  # after the processor's own scaling
    tokens: str  # what replaces its placeholder
    options: dict[str, Any] = field(default_factory=dict)  # for the family's `_process`


@dataclass(frozen=True)
class View:
    """What the vision tower reads in one go: a picture, or the frames of a native video."""

    kind: Kind
    label: str
    images: tuple[Image.Image, ...]
    layout: Layout


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]
    views: tuple[View, ...]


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

    def __init__(self, traits: Traits, processor: Any, config: Any, context_limit: int) -> None:
        self.traits = traits
        self.processor = processor
        self.config = config
        self.title, self.single_picture = traits.title, traits.single_picture
        own_context = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.context_tokens: int = min(own_context or context_limit, context_limit)
        placeholders: dict[Kind, str] = {"image": processor.image_token}
        if getattr(processor, "video_processor", None) is not None:
            placeholders["video"] = processor.video_token
        self._placeholders = placeholders
        self.vocabulary = Vocabulary(processor.tokenizer, placeholders.values())
        self._template = Template(processor, placeholders)
        self.end_of_turn = self.vocabulary.leading_control(self._template.after_answer)
        self.before_answer = self._template.before_answer  # the space after "Assistant:"

    @cached_property
    def details(self) -> tuple[Detail, ...]:
        return distinct_details(lambda size, detail: self._picture_layout(size, detail).seen)

    @cached_property
    def max_frames(self) -> int:
        frame = Clip((Image.new("1", (1920, 1080)),), (0.0,), 1.0)
        views = [p for p in self._pieces(frame, "high") if isinstance(p, View)]
        cost = len(self.vocabulary.encode(views[0].layout.tokens))
        return frames_within(self.context_tokens, cost, self.traits.frame_limit)

    @cached_property
    def preprocessing(self) -> str:
        """The processor's settings for pictures and videos, which its features depend on."""
        parts = (self.processor.image_processor, getattr(self.processor, "video_processor", None))
        return "".join(part.to_json_string() for part in parts if part is not None)

    def prepare(self, request: Request) -> Prepared:
        prompt = self.prompt(request)
        shapes = tuple(view.layout.seen for view in prompt.views for _ in view.images)
        return Prepared(prompt.text, len(prompt.token_ids), shapes)

    def prompt(self, request: Request) -> Prompt:
        """Everything about the model's input but the pixels."""
        if not request.turns:
            raise InputError("The conversation is empty; ask a question.")
        messages: list[Message] = []
        views: list[View] = []
        for turn in request.turns:
            pieces = [p for part in turn.parts for p in self._pieces(part, request.detail)]
            messages.append(
                (turn.role, [p if isinstance(p, str) else Slot(p.kind) for p in pieces])
            )
            views += [piece for piece in pieces if isinstance(piece, View)]
        text = self._template.render(messages, self.vocabulary.disarm)
        if request.answer_prefix:
            text += self.before_answer + self.vocabulary.disarm(request.answer_prefix)
        [expanded], _ = self.processor.get_text_with_replacements(
            [text],
            images_replacements=[view.layout.tokens for view in views if view.kind == "image"],
            videos_replacements=[view.layout.tokens for view in views if view.kind == "video"],
        )
        token_ids = self.vocabulary.encode(expanded)
        return Prompt(self.vocabulary.printable(text), token_ids, tuple(views))

    def encode(self, model: Any, view: View, in_tiles: bool = False) -> Features:
        """Run the vision tower on one view; `in_tiles` splits it up where the family can."""
        images = [redraw(image, view.layout.given) for image in view.images]
        inputs = self._process(view, images).to(device=model.device, dtype=model.dtype)
        kind: Kind = "video" if "pixel_values_videos" in inputs else "image"
        tower = getattr(model.model, f"get_{kind}_features")
        embeddings: list[torch.Tensor] = []
        for batch in self._split(inputs) if in_tiles else [inputs]:
            output = tower(**batch, return_dict=True)
            embeddings += list(output.pooler_output)
        per_layer = tuple(torch.cat(list(f)) for f in output.get("deepstack_features") or ())
        return Features(kind, torch.cat(embeddings), per_layer)

    def places(self, prompt: Prompt) -> list[list[int]]:
        """For each view, where the tokens are that its features replace."""
        free: dict[str, Iterator[int]] = {}
        for kind, token in self._placeholders.items():
            token_id = getattr(self.config, f"{kind}_token_id", None)
            free[token] = iter([i for i, found in enumerate(prompt.token_ids) if found == token_id])
        return [
            [i for token in free for i in islice(free[token], view.layout.tokens.count(token))]
            for view in prompt.views
        ]

    def positions(self, model: Any, prompt: Prompt) -> torch.Tensor:
        """As the rotary embedding takes them: (1, tokens), or (axes, 1, tokens)."""
        return torch.arange(len(prompt.token_ids))[None]

    def model_inputs(
        self, prompt: Prompt, features: Sequence[Features], device: torch.device
    ) -> dict[str, Any]:
        """Arguments for `generate`, given the features of each of the prompt's views."""
        input_ids = torch.tensor([prompt.token_ids], device=device)
        return {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids),
            "mm_encoder_outputs": {
                kind: self._encoder_output([f for f in features if f.kind == kind])
                for kind in {f.kind for f in features}
            },
        }

    def reset(self, model: Any) -> None:  # noqa: B027 (most models keep nothing)
        """Clear whatever a generation leaves on the model object."""

    def _pieces(self, part: Part, detail: Detail) -> Iterator[str | View]:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Picture):
            layout = self._picture_layout(part.image.size, detail)
            yield View("image", part.label, (part.image,), layout)
        elif not part.frames:
            raise InputError(f"There are no frames in {part.label}; choose another video.")
        elif self._template.takes_video:
            yield View("video", part.label, part.frames, self._video_layout(part, detail))
        else:
            yield from self._timed_pictures(part)

    def _timed_pictures(self, clip: Clip) -> Iterator[str | View]:
        layout = self._picture_layout(clip.frames[0].size, "low")
        for index, (frame, time_s) in enumerate(zip(clip.frames, clip.times_s, strict=True)):
            label = f"{clip.label}, frame {index + 1} of {len(clip.frames)}"
            yield f"Frame at {time_s:.1f} s:"
            yield View("image", label, (frame,), layout)
            yield "\n"

    @abstractmethod
    def _picture_layout(self, size: Size, detail: Detail) -> Layout:
        """The same however many other pictures the conversation holds."""

    def _video_layout(self, clip: Clip, detail: Detail) -> Layout:
        """Needed by the families whose processor takes video."""
        raise NotImplementedError

    @abstractmethod
    def _process(self, view: View, images: list[Image.Image]) -> Any:
        """The vision tower's arguments, for images that are already in their `given` shape."""

    def _split(self, inputs: Any) -> list[Any]:
        """The tower's arguments in parts whose features only need joining."""
        return [inputs]

    def _process_video(self, frames: list[Image.Image], **options: Any) -> Any:
        return self.processor.video_processor(
            [frames],
            do_sample_frames=False,
            input_data_format="channels_last",  # or a height of 1 or 3 is taken for the channels
            return_tensors="pt",
            **options,
        )

    def _encoder_output(self, features: list[Features]) -> Any:
        return BaseModelOutputWithPooling(pooler_output=[f.embeddings for f in features])


def video_metadata(clip: Clip) -> VideoMetadata:
    """Processors derive times from frame numbers, so number the frames by the millisecond."""
    return VideoMetadata(
        total_num_frames=round(clip.duration_s * 1000),
        fps=1000,
        duration=clip.duration_s,
        frames_indices=[round(time_s * 1000) for time_s in clip.times_s],
    )

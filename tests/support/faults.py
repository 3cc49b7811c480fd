"""Faults to plant in the fast engine. Each takes `monkeypatch.setattr`."""

from dataclasses import replace

import torch

from vlm_demo.backends.local import caches
from vlm_demo.backends.local.engine import decoder, export, graphs, scheduler


def _change_chunks(patch, change):
    chunk = scheduler.Sequence.chunk
    patch(scheduler.Sequence, "chunk", lambda self, count: change(self, chunk(self, count)))


def _after(patch, owner, name, spoil):
    method = getattr(owner, name)

    def spoilt(self, *args):
        result = method(self, *args)
        spoil(self, result)
        return result

    patch(owner, name, spoilt)


def late_positions(patch):
    def late(sequence, chunk):
        return chunk if sequence.is_reading else replace(chunk, positions=chunk.positions + 1)

    _change_chunks(patch, late)


def positions_of_plain_text(patch):
    def flat(sequence, chunk):
        places = sequence.length + torch.arange(len(chunk.embeddings))
        return replace(chunk, positions=places.expand_as(chunk.positions))

    _change_chunks(patch, flat)


def picture_left_out(patch):
    patch(scheduler.Sequence, "_place_features", lambda *_: None)


def prompt_sees_ahead(patch):
    _after(patch, decoder.Span, "__init__", lambda span, _: setattr(span, "_mask", None))


def answers_see_each_other(patch):
    _after(patch, decoder.SharedSpan, "__init__", lambda span, _: span._mask.zero_())


def cache_loses_its_keys(patch):
    _after(patch, caches.Caches, "keep", lambda kept, _: kept._prefixes[-1].block[:, 0].zero_())


def padding_shows(patch):
    _after(patch, graphs._PaddedSpan, "__init__", lambda span, _: span._mask.zero_())


def rows_are_never_refreshed(patch):
    patch(graphs.Graphs, "_refresh", lambda _, mirror, *more: mirror.zero_())


def rounding_loses_a_sign(patch):
    patch(export, "hadamard", lambda inputs, own=export.hadamard: own(inputs).abs())


def pictures_known_by_size(patch):
    patch(caches, "_digest", lambda image: repr(image.size).encode())

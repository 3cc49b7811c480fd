import torch
from PIL import Image

from tests.support.generation import family_of, new_family, noise, request, user
from vlm_demo.backends.contract import Picture
from vlm_demo.backends.families.base import Features
from vlm_demo.backends.local.caches import Caches, _digests, marked
from vlm_demo.backends.local.engine.key_values import CacheShape, KeyValues

SHAPE = CacheShape(1, 1, 1, torch.float32, torch.device("cpu"))  # 8 bytes a token


def filled(*marks):
    cache = KeyValues(SHAPE, len(marks))
    cache.marks = list(marks)
    cache.block[:] = torch.tensor(marks)[:, None]
    return cache


def holding(tokens, *prefixes):
    caches = Caches(tokens * SHAPE.token_bytes)
    for marks in prefixes:
        caches.keep(filled(*marks))
    return caches


def test_a_branch_gets_a_copy_and_leaves_its_source_alone():
    caches = holding(100, (1, 2, 3))
    branch = caches.start([1, 2, 9], [])
    assert branch.marks == [1, 2] == branch.block[0, 1, 0, :2, 0].tolist()
    branch.block.zero_()
    assert caches.start([1, 2, 3, 4], []).block[0, 1, 0, :3, 0].tolist() == [1, 2, 3]


def test_a_prefix_of_another_is_not_kept_twice():
    assert holding(100, (1, 2), (1, 2, 3), (1,)).nbytes == 3 * SHAPE.token_bytes


def test_the_least_recently_used_prefix_goes_first():
    caches = holding(6, (1, 1, 1), (2, 2, 2))
    caches.start([1, 9], [])
    caches.keep(filled(3, 3, 3))
    assert [caches.reusable([n] * 3, []) for n in (1, 2, 3)] == [3, 0, 3]


def test_the_start_of_a_prefix_that_is_too_long_is_kept():
    caches = holding(2, (1, 2, 3))
    assert (caches.reusable([1, 2, 3], []), caches.nbytes) == (2, caches.budget)


def test_features_count_towards_the_budget_and_outlast_prefixes():
    caches = holding(8, range(8))
    caches.keep_features(b"small", Features("image", torch.zeros(2, 2)))
    caches.keep_features(b"large", Features("image", torch.zeros(9, 2)))
    assert caches.features(b"small") and not caches.features(b"large")
    assert caches.nbytes == 16


def key(image, family=None, detail="low", label="a"):
    family = family or family_of("idefics3")
    prompt = family.prompt(request(user(Picture(image, label)), detail=detail))
    return marked(family, prompt, "")[1][0].key


def test_a_picture_is_known_by_its_pixels_and_settings_and_not_by_its_name():
    page = noise((900, 700))
    dotted = page.copy()
    dotted.putpixel((899, 699), (1, 2, 3))
    rescaling = new_family("idefics3", change=lambda p: setattr(p.image_processor, "resample", 0))
    assert key(page) == key(page.copy(), label="b")
    assert len({key(page), key(dotted), key(page, detail="medium"), key(page, rescaling)}) == 4


def test_a_picture_is_hashed_once_and_forgotten_with_its_object(monkeypatch):
    page, crops, crop = noise((64, 64)), [], Image.Image.crop
    monkeypatch.setattr(Image.Image, "crop", lambda *args: crops.append(None) or crop(*args))
    assert key(page) == key(page) and len(crops) == 1
    address = id(page)
    del page
    assert address not in _digests

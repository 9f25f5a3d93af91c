"""A function that was run once on stand-ins gives what the function itself gives, or says that it cannot."""

import math
import random
from typing import NamedTuple

import torch

from csr_attention.runtime.sizes import generalised, untraced


class Shape(NamedTuple):
    rows: int
    width: int
    is_padded: bool


def launch(shape, count):
    elements = math.prod(shape[:2]) + (-shape.width % 4 if shape.is_padded else 0)
    blocks = min(-(-elements // 32), 1 << count.bit_length())
    return "name", (blocks, 7 - count >> 1), tuple(1.5 * shape.rows for _ in range(count)), shape.rows or None


def test_it_agrees_with_the_function_wherever_it_answers():
    draw = random.Random(0)
    calls = [(Shape(draw.randrange(9), draw.randrange(99), draw.random() < 0.5), draw.randrange(3)) for _ in range(300)]
    known = []
    for arguments in calls:
        if not any(general(arguments) for general in known):
            known.append(generalised(launch, arguments))
        assert {general(arguments) for general in known} - {None} == {launch(*arguments)}
    assert len(known) <= 2 * 2 * 3 * 2  # padded or not, capped or not, each count, with rows or without


def test_a_tensor_is_its_address_and_cannot_stand_for_none():
    first, second = torch.ones(1), torch.ones(1)
    general = generalised(lambda tensor, absent: (tensor + 4, absent), (first, None))
    assert general((second, None)) == (second.data_ptr() + 4, None)
    assert general((None, None)) is general((first, second)) is general((first, None, None)) is None


def test_an_untraced_function_is_called_with_each_calls_numbers():
    general = generalised(lambda a, b: untraced(divmod, a + 1, b)[1] * untraced(math.gcd, 4, 6), (9, 4))
    assert [general((9, 4)), general((20, 8))] == [4, 10]

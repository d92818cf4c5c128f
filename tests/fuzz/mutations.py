import os
import random

_EDGES = (0, 1, 2, 15, 255, 4096, 4097, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1)


def cases(count):
    """A generator of its own for each, so that a failing one can be run alone."""
    return map(random.Random, range(count * int(os.environ.get("FUZZ_FACTOR", "1"))))


def edge(rng):
    return rng.choice(_EDGES)


def mutated(rng, data, keep_length=False):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, length = rng.randrange(len(data) + 1), rng.choice([1, 4, 8, 40])
        place = slice(at, at + length)
        match rng.randrange(3 if keep_length else 6):
            case 0:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case 1:
                word = slice(at // 4 * 4, at // 4 * 4 + 4)
                data[word] = edge(rng).to_bytes(4, "little")[: len(data[word])]
            case 2:
                data[place] = rng.randbytes(len(data[place]))
            case 3:
                del data[place]
            case 4:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:length]
            case 5:
                del data[at:]
    return bytes(data)


def mutate_field(rng, message):
    """Changes one field of a protobuf message, at any depth, so that the message still parses."""
    chosen = {field for field, _ in message.ListFields()}
    fields = [each for each in message.DESCRIPTOR.fields if each in chosen or not each.containing_oneof]
    if not (fields := [field for field in fields if not field.is_repeated]):
        return
    value = getattr(message, name := rng.choice(fields).name)
    match value:
        case bool():
            setattr(message, name, not value)
        case int():
            setattr(message, name, rng.choice([edge(rng), value + 1, max(0, value - 1)]) % 2**32)
        case float():
            setattr(message, name, rng.choice([-1, 0, 1e300, float("nan"), float("inf")]))
        case bytes():
            setattr(message, name, mutated(rng, value or bytes(8)))
        case str():
            setattr(message, name, rng.choice(["", "\0", "é" * 5000, '"\n']))
        case _:
            mutate_field(rng, value)

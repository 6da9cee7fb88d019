"""The matrix unit's instructions in NumPy, for one thread. Generated code calls back to them."""

import ctypes

import numpy as np

NAMES = ("ldtilecfg", "tilerelease", "tilezero", "tileloadd64", "tilestored64", "tdpbf16ps")
registers = []


def rows_at(address, pitch):
    memory = (ctypes.c_char * (15 * pitch + 64)).from_address(address)
    return np.ndarray((16, 16), np.uint32, memory, strides=(pitch, 4))


def halves(words):
    return (x.view(np.float32) for x in (words << 16, words >> 16 << 16))


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
def execute(number, first, second, third):
    match NAMES[number]:
        case "ldtilecfg":
            registers[:] = np.zeros((8, 16, 16), np.uint32)
        case "tilerelease":
            registers.clear()
        case "tilezero":
            registers[first][:] = 0
        case "tileloadd64":
            registers[first][:] = rows_at(second, third)
        case "tilestored64":
            rows_at(second, third)[:] = registers[first]
        case "tdpbf16ps":
            with np.errstate(all="ignore"):  # rows and columns past the last hold rubbish
                low, high = map(np.matmul, halves(registers[second]), halves(registers[third]))
                registers[first].view(np.float32)[:] += low + high


def instruction(e, name, *registers, rows=()):
    address = ctypes.cast(execute, ctypes.c_void_p).value
    e.call(e.word(address), NAMES.index(name), *[*registers, *rows, 0, 0, 0][:3])

"""CuPy jobs with one common mistake each, and a healthy one: `python mistakes_cupy.py NAME [--mended]`.

known.py lists them. They are sized for an H100, and compute in float64 on purpose, as scientific code does.
"""

import cupy
import numpy
import steps

SIDE = 4096


def tick():
    cupy.cuda.Device().synchronize()
    steps.tick()


def random_field():
    return cupy.asarray(numpy.random.default_rng(0).random((SIDE, SIDE)))


@cupy.fuse()
def average(up, down, left, right):
    return (up + down + left + right) * 0.25


def relax(u):
    u[1:-1, 1:-1] = average(u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:])  # planted: cupy_no_pool


def relax_step_by_step(u):
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * 0.25  # planted: cupy_stencil


def cupy_stencil(mended):
    field = random_field()
    while True:
        for _ in range(20):
            (relax if mended else relax_step_by_step)(field)
        tick()


def healthy_cupy():
    field = random_field()
    frequencies = numpy.fft.fftfreq(SIDE)[:, None] ** 2 + numpy.fft.rfftfreq(SIDE) ** 2
    damping = cupy.asarray(numpy.exp(-frequencies))
    while True:
        for _ in range(20):
            spectrum = cupy.fft.rfft2(field)
            spectrum *= damping
            field = cupy.fft.irfft2(spectrum)
            relax(field)
        tick()


def cupy_syncs(mended):
    field = random_field()
    while True:
        for _ in range(20):
            relax(field)
        probes = field[SIDE // 2]
        total = 0.0
        if mended:
            total += probes.sum()
        else:
            for index in range(SIDE):
                total += float(probes[index])  # planted: cupy_syncs
        tick()


def cupy_no_pool(mended):
    if not mended:
        cupy.cuda.set_allocator(None)
    field = random_field()
    while True:
        for _ in range(20):
            relax(field)
        tick()


if __name__ == "__main__":
    steps.main(globals())

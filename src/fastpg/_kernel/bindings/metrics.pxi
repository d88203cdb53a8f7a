cimport cython
from libc.stdint cimport int64_t

from fastpg._kernel.runner cimport statistics as stats
from fastpg._kernel.runner.metrics cimport Metrics as MetricsStruct
from fastpg._kernel.runner.metrics cimport Window, compute_penalty, count_metric_episode, count_metric_step
from fastpg._kernel.utils.buffers cimport get_address

import numpy


@cython.final
cdef class Metrics:
    """The metrics of one run, each with its own `Statistics`. Array arguments must be contiguous float64."""
    cdef MetricsStruct c
    cdef list owners

    def __init__(self, list statistics):
        addresses = numpy.array([<size_t>&(<Statistics?>entry).c for entry in statistics], numpy.uintp)
        self.owners = [statistics[:], addresses]
        self.c.count = len(statistics)
        self.c.statistics = <stats.Statistics**>get_address(addresses)

    def set_constraints(self, multipliers, window, sums, squares):
        self.owners += [multipliers, window, sums, squares]
        self.c.multipliers = <double*>get_address(multipliers)
        self.c.window = <Window*>get_address(window)
        self.c.sums = <double*>get_address(sums)
        self.c.squares = <double*>get_address(squares)

    def compute_penalty(self, values):
        return compute_penalty(&self.c, <double*>get_address(values))

    def record_step(self, values, double reward, double elapsed):
        count_metric_step(&self.c, <double*>get_address(values), reward, elapsed)

    def record_steps(self, values, rewards, elapsed):
        """Record one step for each row of `values`. If `elapsed` is None, each takes one unit of time."""
        cdef const double* value_data = <double*>get_address(values)
        cdef const double* reward_data = <double*>get_address(rewards)
        cdef const double* elapsed_data = <double*>get_address(elapsed)
        cdef Py_ssize_t i
        for i in range(len(rewards)):
            count_metric_step(
                &self.c, value_data + i * self.c.count, reward_data[i], 1 if elapsed_data == NULL else elapsed_data[i]
            )

    def record_episode(self, totals, int64_t length):
        count_metric_episode(&self.c, <double*>get_address(totals), length)

"""Stub benchmark jobs, in a module that imports quickly because each timing starts a new process."""

from benchmarks.job import OutputMismatchError, Row


class MatchingJob:
    def time_harness(self, context):
        return [Row("nothing", 0.5)]

    def time_baseline(self, context, tuned):
        return [2.0 if tuned else 600.0]

    def check(self, context):
        pass


class MismatchingJob(MatchingJob):
    def check(self, context):
        raise OutputMismatchError("1 is not 2")

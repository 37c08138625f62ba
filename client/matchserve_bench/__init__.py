"""Measures a server's throughput and latency under load, with NVIDIA's perf_analyzer."""

from matchserve_bench.benchmark import Benchmark
from matchserve_bench.converted import ConvertedBenchmark
from matchserve_bench.perf_analyzer import find_perf_analyzer
from matchserve_bench.trial import Row

__all__ = ["Benchmark", "ConvertedBenchmark", "Row", "find_perf_analyzer"]

"""The throughput of one converted model, a small transformer encoder, with Triton's batching and without it."""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch

from matchserve_bench import ConvertedBenchmark, find_perf_analyzer
from matchserve_builder.convert.convert import convert
from matchserve_runtime.engines import tf32
from matchserve_server.launch.server import running_server

TOKENS, WIDTH, HEADS, LAYERS, MOST_ROWS = 64, 256, 4, 4, 16


class Encoder(torch.nn.Module):
    """From token numbers to one vector, so that requests are small and the model's own time counts."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(1000, WIDTH)
        self.projections = torch.nn.ModuleList(torch.nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.perceptrons = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.LayerNorm(WIDTH),
                torch.nn.Linear(WIDTH, 4 * WIDTH),
                torch.nn.ReLU(),
                torch.nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(LAYERS)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x: torch.Tensor = self.embed(tokens)
        for project, perceptron in zip(self.projections, self.perceptrons, strict=True):
            query, key, value = (
                project(x).reshape(-1, TOKENS, 3 * HEADS, WIDTH // HEADS).transpose(1, 2).split(HEADS, 1)
            )
            shares = (query @ key.transpose(2, 3) * (WIDTH // HEADS) ** -0.5).softmax(3)
            x = x + (shares @ value).transpose(1, 2).reshape(-1, TOKENS, WIDTH)
            x = x + perceptron(x)
        return x.mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--seconds", type=float, default=3, help="for each figure")
    parser.add_argument("--perf-analyzer", type=Path)
    options = parser.parse_args()
    analyzer = find_perf_analyzer(options.perf_analyzer)
    tf32.claim_process()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        file, repository, example = Path(folder, "encoder.onnx"), Path(folder, "models"), torch.zeros(2, TOKENS).long()
        names, axes = ["tokens"], {"tokens": {0: "batch"}}
        torch.onnx.export(Encoder().eval(), (example,), file, input_names=names, dynamic_axes=axes, dynamo=False)
        shapes = [f"tokens:1x{TOKENS}:1x{TOKENS}:{MOST_ROWS}x{TOKENS}"]
        for name in "batched", "unbatched":
            convert(file, repository, name=name, shapes=shapes, engine=options.engine, no_batching=name == "unbatched")
        with running_server(repository) as server:
            rates = {}
            for name in "batched", "unbatched":
                benchmark = ConvertedBenchmark(
                    server.url, name, concurrencies=options.concurrency, seconds=options.seconds, analyzer=analyzer
                )
                print(benchmark.title)
                rates[name] = [row.throughput for row in benchmark.measure()]
    print("\n| Requests in flight | Batched, requests/s | Unbatched, requests/s | Ratio |\n|---|---|---|---|")
    for concurrency, batched, unbatched in zip(options.concurrency, *rates.values(), strict=True):
        print(f"| {concurrency} | {batched:,.0f} | {unbatched:,.0f} | {batched / unbatched:.1f} |")


if __name__ == "__main__":
    main()

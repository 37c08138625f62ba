"""An ensemble that is not ours, to serve beside our models."""

from matchserve_runtime.store.replacement import replace_folders

STEP = """import os, pathlib, triton_python_backend_utils as backend
class TritonPythonModel:
    def initialize(self, arguments):
        live = b"mode=poll" in pathlib.Path(f"/proc/{{os.getppid()}}/cmdline").read_bytes()
        assert not ({fails}), "no room"
    def execute(self, requests):
        return [backend.InferenceResponse([backend.Tensor("y", r.inputs()[0].as_numpy() + {adds})]) for r in requests]
"""
SUM = "sum", "sum_pad", "sum_unpad"
TENSORS = 'input {name: "x" data_type: TYPE_INT32 dims: 1} output {name: "y" data_type: TYPE_INT32 dims: 1}'


def install_sum(repository, first, second, fails="False"):
    """A user's own ensemble, which loads in a moment. `fails` says when its second step does not."""

    def write(staging):
        wiring = ""
        for name, adds, failing, x, y in ("sum_pad", first, "False", "x", "z"), ("sum_unpad", second, fails, "z", "y"):
            (staging / name / "1").mkdir(parents=True)
            (staging / name / "1/model.py").write_text(STEP.format(adds=adds, fails=failing))
            config = f'backend: "python" instance_group {{kind: KIND_CPU}} {TENSORS}'
            (staging / name / "config.pbtxt").write_text(config)
            maps = f'input_map {{key: "x" value: "{x}"}} output_map {{key: "y" value: "{y}"}}'
            wiring += f'step {{model_name: "{name}" model_version: -1 {maps}}}'
        (staging / "sum/1").mkdir(parents=True)
        (staging / "sum/config.pbtxt").write_text(f'platform: "ensemble" {TENSORS} ensemble_scheduling {{{wiring}}}')

    replace_folders(repository, SUM, write)

from matchserve_server.triton_model import TritonPythonModel

__all__ = ["TritonPythonModel"]

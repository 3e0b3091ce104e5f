"""A client for the Millrace model server."""

from ._client import Client
from ._replies import Error, Model, Outputs, TensorInfo, Version

__all__ = ["Client", "Error", "Model", "Outputs", "TensorInfo", "Version"]

"""A command's output folder. Every result reaches the disk through `Output`."""

from diffoseg.outputs.folder import Output, ResultKind, beside
from diffoseg.outputs.staging import finish_commit

__all__ = ["Output", "ResultKind", "beside", "finish_commit"]

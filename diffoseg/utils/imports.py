"""Importing MONAI without searching its million lasting objects for garbage again and again."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """In a process that freezes objects, as the command line does, the new ones are frozen too."""
    if name in sys.modules:
        return import_module(name)
    collects = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if gc.get_freeze_count():
            gc.freeze()
        if collects:
            gc.enable()

"""Every case, by name."""

from ..case import Entry, Setup
from . import blocks, cpu, graphs, largest, models, sequences, workloads

GROUPS = ("workloads", "jobs", "options", "largest", "layers", "models", "blocks", "cpu")
BY_DEFAULT = {"cuda": ["workloads", "jobs"], "cpu": ["workloads"]}


def catalogue(setup: Setup) -> dict[str, Entry]:
    files = {path: workloads.file_entry(path, setup.file_layout) for path in setup.files}
    jobs = sequences.ENTRIES | graphs.ENTRIES
    layers = graphs.layer_entries(setup.edge_dims)
    return workloads.ENTRIES | jobs | largest.ENTRIES | layers | models.ENTRIES | blocks.ENTRIES | cpu.ENTRIES | files

"""A fair comparison of semi-supervised learning and pre-trained models when labels are few."""

# Lazy, so that `harness list` and plugin discovery never import torch.
lazy from harness.api.benchmark import Benchmark, read_benchmarks
lazy from harness.api.catalog import Catalog
lazy from harness.api.dataset import Dataset, Listing, Sample
lazy from harness.api.hooks import BackboneSpec, Lazy, hookimpl
lazy from harness.api.images import Images, Pixels
lazy from harness.api.matching import match_clusters
lazy from harness.api.method import Method, Task
lazy from harness.api.protocol import Protocol, Split, SplitSummary
lazy from harness.api.settings import Advantages, Config, Preset, added_setting
lazy from harness.api.tracker import TrackedRun, Tracker
lazy from harness.comparison.pipeline import compare
lazy from harness.comparison.result import Comparison
lazy from harness.data.datasets.published import PublishedDataset
lazy from harness.data.readers.user_data import Arrays, Folder
lazy from harness.leaderboard.submission import Submission, submit
lazy from harness.reports.figures import build_figures, plot_results
lazy from harness.reports.frame import load_results_frame
lazy from harness.reports.table import ScoreTable
lazy from harness.reports.table_builder import build_table
lazy from harness.results.record import Record
lazy from harness.results.record_list import read_records
lazy from harness.runner.evaluate import RunsFailed, evaluate
lazy from harness.runner.export.onnx_file import export_model
lazy from harness.runner.prediction import Prediction
lazy from harness.runner.rerun import Rerun, rerun
lazy from harness.runner.saved_model import Model, load
lazy from harness.runner.sorting import sort_images
lazy from harness.suggestion.pipeline import suggest
lazy from harness.suggestion.result import Suggestions
lazy from harness.sweep.controller import run_sweep
lazy from harness.sweep.tuning.result import Tuning
lazy from harness.sweep.tuning.search import tune
lazy from harness.training_loop.loop import steps
lazy from harness.training_loop.run_metadata import note, save_picture, used_weights, warn
lazy from harness.training_loop.step import Step
lazy from harness.utils.errors import HarnessError, InputError

__all__ = [
    "Advantages",
    "Arrays",
    "BackboneSpec",
    "Benchmark",
    "Catalog",
    "Comparison",
    "Config",
    "Dataset",
    "Folder",
    "HarnessError",
    "Images",
    "InputError",
    "Lazy",
    "Listing",
    "Method",
    "Model",
    "Pixels",
    "Prediction",
    "Preset",
    "Protocol",
    "PublishedDataset",
    "Record",
    "Rerun",
    "RunsFailed",
    "Sample",
    "ScoreTable",
    "Split",
    "SplitSummary",
    "Step",
    "Submission",
    "Suggestions",
    "Task",
    "TrackedRun",
    "Tracker",
    "Tuning",
    "added_setting",
    "build_figures",
    "build_table",
    "compare",
    "evaluate",
    "export_model",
    "hookimpl",
    "load",
    "load_results_frame",
    "match_clusters",
    "note",
    "plot_results",
    "read_benchmarks",
    "read_records",
    "rerun",
    "run_sweep",
    "save_picture",
    "sort_images",
    "steps",
    "submit",
    "suggest",
    "tune",
    "used_weights",
    "warn",
]

#!/usr/bin/env python3
"""Train or evaluate a domain-adaptive Faster R-CNN. The arguments are Detectron2's, plus --method and --import."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from dafrcnn_ext import DATrainer, UserError  # first: it explains a PyTorch that Detectron2 cannot import

# isort: split
from detectron2.config import CfgNode
from detectron2.engine import default_argument_parser, default_setup
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.logger import setup_logger

from dafrcnn_ext.allocator import disable_malloc_trimming
from dafrcnn_ext.checkpoint import load_detector
from dafrcnn_ext.config import flatten_config, load_config, method_file
from dafrcnn_ext.config.loading import list_stated_keys
from dafrcnn_ext.engine import join_process_group, relaunch_with_torchrun
from dafrcnn_ext.engine.completion import complete_evaluation_config
from dafrcnn_ext.errors import exit_on_user_error
from dafrcnn_ext.runs.directory import is_run_directory, read_saved_config
from dafrcnn_ext.runs.layout import CONFIG_FILE
from dafrcnn_ext.runs.logs import log_to_run
from dafrcnn_ext.workflows.arguments import import_user_modules
from dafrcnn_ext.workflows.train import train


def parse_arguments() -> argparse.Namespace:
    parser = default_argument_parser()
    parser.add_argument("--method", help="an overlay from configs/methods to put on top of the config file")
    parser.add_argument("--import", dest="modules", action="append", default=[], help="a module to import first")
    return parser.parse_args()


def build_config(args: argparse.Namespace) -> CfgNode:
    """--config-file, --method and the overrides. A run's own config is read in today's format."""
    file = Path(args.config_file)
    is_saved = file.name == CONFIG_FILE and is_run_directory(file.parent)
    base = flatten_config(read_saved_config(file.parent)) if is_saved else file
    return load_config(base, *([method_file(args.method)] if args.method else []), overrides=args.opts)


def run_default_setup(cfg: CfgNode, args: argparse.Namespace) -> None:
    """`default_setup` without OUTPUT_DIR, where it would overwrite the config.yaml of a run before any check."""
    cfg = cfg.clone()
    del cfg["OUTPUT_DIR"]
    default_setup(cfg, args)
    setup_logger(distributed_rank=comm.get_rank(), name="dafrcnn_ext")


def evaluate_checkpoint(cfg: CfgNode, resume: bool) -> None:
    """Score MODEL.WEIGHTS, or with `resume` the last checkpoint in OUTPUT_DIR, on DATASETS.TEST."""
    with log_to_run(Path(cfg.OUTPUT_DIR)) if comm.is_main_process() else nullcontext():
        cfg = complete_evaluation_config(cfg)
        results = DATrainer.test(cfg, load_detector(cfg, resume))
        if comm.is_main_process():
            verify_results(cfg, results)


def main() -> None:
    args = parse_arguments()
    with exit_on_user_error():
        if not args.config_file:
            raise UserError("Give a --config-file, such as configs/presets/cpu.yaml.")
        import_user_modules(args.modules)
        cfg = build_config(args)
        relaunch_with_torchrun(args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)
        disable_malloc_trimming()
        with join_process_group(cfg.MODEL.DEVICE):
            run_default_setup(cfg, args)
            if args.eval_only:
                evaluate_checkpoint(cfg, args.resume)
            else:
                train(cfg, args.resume, stated_keys=list_stated_keys([args.config_file], args.opts) | {"PRESET"})


if __name__ == "__main__":
    main()

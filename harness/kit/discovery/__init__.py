"""Shared parts of methods that discover classes by fine-tuning a backbone's last block, as SimGCD does.

- `config`: the settings, schedules and presets of the training loop.
- `training_set`: the training images and their batch sampler.
- `token_cache`: the frozen layers' output for images, computed on demand or cached.
- `heads`: the trainable modules.
- `losses`: loss terms over two views of a partly labeled batch.
- `trainer`: the optimizer, training loop and inference of `simgcd` and `cscowssl`.
- `auxiliary`, `text_files`: the auxiliary model and the text files that settings name.
"""

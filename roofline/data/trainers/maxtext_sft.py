"""Starts MaxText's fine-tuning program for `--verify`, in MaxText's own environment.

That program cannot use MaxText's synthetic data as it is, since that needs a config that can be hashed.
"""

if __name__ == "__main__":
    import runpy

    from maxtext.configs.types import MaxTextConfig

    MaxTextConfig.__hash__ = object.__hash__
    runpy.run_module("maxtext.trainers.post_train.sft.train_sft", run_name="__main__", alter_sys=True)

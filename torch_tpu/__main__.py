"""`python -m torch_tpu` is `torch-tpu`, which lets torchrun start it."""

from torch_tpu.cli.main import main

if __name__ == "__main__":
    main()

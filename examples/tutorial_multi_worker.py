"""Tutorial 2: the loop of the first tutorial on a cluster, which goes on from its checkpoint if a task dies.

shoal launch --workers 2 --max-restarts 3 examples/tutorial_multi_worker.py checkpoints

Only the strategy changes. It finds the cluster in TF_CONFIG, or in the variables of Slurm, torchrun or MPI. Every task
runs the whole script, and loads only its own part of each batch. On several machines, give them a directory that all
can reach, such as s3://bucket/run.
"""

import sys

from tutorial_custom_loop import main

import shoal

with shoal.MultiWorkerMirroredStrategy() as strategy:
    main(strategy, sys.argv[1])

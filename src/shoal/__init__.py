"""The distribution strategies of `tf.distribute`, for PyTorch.

These are the public names. Each is imported when it is first used, so that `import shoal` does not load PyTorch.

PYTEST_DONT_REWRITE, since the package is also a plugin of pytest.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shoal.checkpoint.checkpoint import Checkpoint as Checkpoint
    from shoal.cluster.discovery import configure_cluster as configure_cluster
    from shoal.cluster.resolvers import ClusterResolver as ClusterResolver
    from shoal.cluster.resolvers import SageMakerClusterResolver as SageMakerClusterResolver
    from shoal.cluster.resolvers import SimpleClusterResolver as SimpleClusterResolver
    from shoal.cluster.resolvers import TFConfigClusterResolver as TFConfigClusterResolver
    from shoal.cluster.resolvers import VertexClusterResolver as VertexClusterResolver
    from shoal.cluster.resolvers_by_rank import MPIClusterResolver as MPIClusterResolver
    from shoal.cluster.resolvers_by_rank import SlurmClusterResolver as SlurmClusterResolver
    from shoal.cluster.resolvers_by_rank import TorchrunClusterResolver as TorchrunClusterResolver
    from shoal.cluster.spec import ClusterSpec as ClusterSpec
    from shoal.collectives.communication import CommunicationImplementation as CommunicationImplementation
    from shoal.collectives.communication import CommunicationOptions as CommunicationOptions
    from shoal.collectives.cross_device_ops import HierarchicalCopyAllReduce as HierarchicalCopyAllReduce
    from shoal.collectives.cross_device_ops import NcclAllReduce as NcclAllReduce
    from shoal.collectives.cross_device_ops import ReductionToOneDevice as ReductionToOneDevice
    from shoal.collectives.cross_device_ops import SharedMemoryAllReduce as SharedMemoryAllReduce
    from shoal.data.datasets import InputContext as InputContext
    from shoal.errors import MismatchError as MismatchError
    from shoal.errors import UnavailableError as UnavailableError
    from shoal.estimator.config import RunConfig as RunConfig
    from shoal.estimator.coordinator import CoordinatorMode as CoordinatorMode
    from shoal.estimator.coordinator import get_current_worker_context as get_current_worker_context
    from shoal.estimator.coordinator import run_distribute_coordinator as run_distribute_coordinator
    from shoal.estimator.coordinator import should_run_distribute_coordinator as should_run_distribute_coordinator
    from shoal.estimator.estimator import Estimator as Estimator
    from shoal.estimator.exporters import BestExporter as BestExporter
    from shoal.estimator.exporters import LatestExporter as LatestExporter
    from shoal.estimator.hooks import EarlyStopping as EarlyStopping
    from shoal.estimator.hooks import Hook as Hook
    from shoal.estimator.roles import train_and_evaluate as train_and_evaluate
    from shoal.estimator.specs import EstimatorSpec as EstimatorSpec
    from shoal.estimator.specs import EvalSpec as EvalSpec
    from shoal.estimator.specs import TrainSpec as TrainSpec
    from shoal.parameter_server.coordinator import ClusterCoordinator as ClusterCoordinator
    from shoal.parameter_server.coordinator import RemoteValue as RemoteValue
    from shoal.parameter_server.partitioners import FixedShardsPartitioner as FixedShardsPartitioner
    from shoal.parameter_server.partitioners import MaxSizePartitioner as MaxSizePartitioner
    from shoal.parameter_server.partitioners import MinSizePartitioner as MinSizePartitioner
    from shoal.remote.server import Server as Server
    from shoal.strategies.base import Strategy as Strategy
    from shoal.strategies.base import ValueContext as ValueContext
    from shoal.strategies.central_storage import CentralStorageStrategy as CentralStorageStrategy
    from shoal.strategies.default import get_replica_context as get_replica_context
    from shoal.strategies.default import get_strategy as get_strategy
    from shoal.strategies.default import has_strategy as has_strategy
    from shoal.strategies.default import in_cross_replica_context as in_cross_replica_context
    from shoal.strategies.factory import get_distribution_strategy as get_distribution_strategy
    from shoal.strategies.factory import get_strategy_scope as get_strategy_scope
    from shoal.strategies.mesh import MeshStrategy as MeshStrategy
    from shoal.strategies.mirrored import MirroredStrategy as MirroredStrategy
    from shoal.strategies.multi_worker import MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy
    from shoal.strategies.one_device import OneDeviceStrategy as OneDeviceStrategy
    from shoal.strategies.parameter_server import ParameterServerStrategy as ParameterServerStrategy
    from shoal.strategies.tpu import TPUStrategy as TPUStrategy
    from shoal.training.batch_norm import sync_batch_norm as sync_batch_norm
    from shoal.training.losses import get_loss_reduction as get_loss_reduction
    from shoal.training.losses import global_mean as global_mean
    from shoal.training.session import no_sync as no_sync
    from shoal.values.enums import ReduceOp as ReduceOp
    from shoal.values.enums import VariableAggregation as VariableAggregation
    from shoal.values.enums import VariableSynchronization as VariableSynchronization
    from shoal.values.per_replica import Mirrored as Mirrored
    from shoal.values.per_replica import PerReplica as PerReplica
    from shoal.values.replica import ReplicaContext as ReplicaContext
    from shoal.values.scope import cache_variable_reads as cache_variable_reads
    from shoal.values.structures import assert_mirrored as assert_mirrored
    from shoal.values.structures import is_distributed_variable as is_distributed_variable
    from shoal.values.structures import is_mirrored as is_mirrored
    from shoal.values.structures import is_sync_on_read as is_sync_on_read
    from shoal.values.structures import regroup as regroup
    from shoal.values.structures import select_replica as select_replica
    from shoal.values.structures import select_replica_mirrored as select_replica_mirrored
    from shoal.values.structures import update_regroup as update_regroup
    from shoal.values.structures import validate_colocate as validate_colocate
    from shoal.values.structures import validate_colocate_distributed_variable as validate_colocate_distributed_variable
    from shoal.values.structures import value_container as value_container
    from shoal.values.variables import MirroredVariable as MirroredVariable
    from shoal.values.variables import SyncOnReadVariable as SyncOnReadVariable
    from shoal.values.variables import Variable as Variable
else:
    import ast
    import importlib
    from pathlib import Path

    _HOMES = {
        alias.name: node.module
        for node in ast.walk(ast.parse(Path(__file__).read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shoal.")
        for alias in node.names
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return __all__

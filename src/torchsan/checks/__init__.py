"""One small module per rule. A check takes a happening and returns a finding or None; it never prints or patches."""

from torchsan.checks import portability
from torchsan.checks.check import Check, checks_of
from torchsan.checks.collective import unused_parameters
from torchsan.checks.dataparallel import (
    batchnorm_single_sample,
    checkpoint_keys,
    fixed_batch_size,
    lost_state,
    module_off_first_gpu,
    no_parameters,
    pinned,
    spare_replica,
    ungatherable_output,
    unsplit_argument,
    vector_loss,
    wrapped_attribute,
    wrong_dimension,
)
from torchsan.checks.device import (
    ddp_device_ids,
    dropped_move,
    forked_process,
    gradient,
    invalid_ordinal,
    mixed_operands,
    must_be_on_cpu,
    nccl,
    non_leaf_parameter,
    numpy_of_gpu,
    optimizer_state,
    other_ranks_gpu,
    out_of_memory,
    output_left_gpu,
    unmoved_attribute,
    unmoved_module,
    wrong_generator,
)
from torchsan.checks.labels import label
from torchsan.checks.numeric import explosion, non_finite
from torchsan.checks.replica import same_shuffle, stale_optimizer

__all__ = ["Check", "all_checks", "label"]


def all_checks(is_rehearsal: bool) -> list[Check]:
    """For an error, the first check to explain it wins, so the specific stand before the general."""
    return checks_of(
        explosion,
        non_finite,
        # Operands on two devices.
        ddp_device_ids,
        optimizer_state,
        unsplit_argument.hides_its_tensors,
        pinned,
        output_left_gpu,
        dropped_move,
        unmoved_attribute,
        unmoved_module,
        mixed_operands,
        # A call through DataParallel, and what becomes of its result.
        module_off_first_gpu,
        no_parameters,
        spare_replica,
        batchnorm_single_sample,
        unsplit_argument,
        vector_loss,
        ungatherable_output,
        fixed_batch_size,
        wrong_dimension,
        wrong_dimension.TimeSplit(is_rehearsal),
        wrapped_attribute,
        lost_state.LostState,
        checkpoint_keys.CheckpointKeys,
        # Each with a happening of its own.
        non_leaf_parameter.NonLeafParameters,
        numpy_of_gpu,
        must_be_on_cpu,
        wrong_generator,
        invalid_ordinal,
        forked_process,
        gradient,
        nccl,
        out_of_memory,
        other_ranks_gpu.OtherRanksGpu,
        unused_parameters,
        same_shuffle.SameShuffle,
        stale_optimizer.StaleOptimizer,
        *portability.members(),
    )

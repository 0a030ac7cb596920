"""PyTorch's OpInfo database, as it describes a recent GPU. It ships in every wheel, and needs `expecttest`."""

from torch.testing._internal import common_cuda

for name in dir(common_cuda):
    if name.startswith("SM") and name.endswith("OrLater"):
        setattr(common_cuda, name, True)

from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402


def dtypes_of(op, device_type):
    return set(op.supported_dtypes(device_type))


def samples_of(op, dtype, device, most, **options):
    """At most so many, spread evenly over all."""
    samples = list(op.sample_inputs(device, dtype, **options))
    return samples[:: -(-len(samples) // most) or 1]


def run(op, sample):
    return op(sample.input, *sample.args, **sample.kwargs)


__all__ = ["dtypes_of", "op_db", "run", "samples_of"]

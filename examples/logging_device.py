"""A custom device that prints each op, and has another device run it."""

import farside as far


class LoggingDevice:
    """Each of its tensors has one part: the real tensor, on `target`."""

    def __init__(self, target):
        self.target = target

    def execute(self, op, inputs):
        outputs = op.run(inputs, [self.target])
        print(f"{op.name}({describe(inputs)}) -> {describe(outputs) or None}")
        return outputs

    def copy_on(self, tensor):
        return [tensor]  # `target` fetches it when the op runs

    def copy_off(self, parts):
        return parts[0]


def describe(tensors):
    return ", ".join(f"{part.dtype}{list(part.shape)}" for (part,) in tensors)


if __name__ == "__main__":
    with far.LocalCluster(1) as cluster, far.connect(cluster):
        far.register_device("/device:LOG:0", LoggingDevice("/job:worker"))
        with far.device("/device:LOG:0"):
            x = far.reshape(far.arange(6.0), (2, 3))
            y = far.sum(x @ x.T)
        print(f"{float(y)} on {y.device}")

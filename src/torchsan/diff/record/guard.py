"""Report a fault of the recorder's own, which must not end the user's training."""

from torchsan.probe import bus


class Guard:
    has_failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.has_failed:
            self.has_failed = True
            bus.publish(bus.ListenerFailed(error))
        return True

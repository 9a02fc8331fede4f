from numerics.backends.base import Backend


class TensorRT(Backend):
    name = "tensorrt"

    def unavailable(self) -> str | None:
        return "not written yet"

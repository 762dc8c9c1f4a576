"""The machine that a model is compiled or tuned for."""

from infersweep.manifest import Record


class Machine(Record):
    cpu: str
    mcpu: str | None
    threads: int

    def __str__(self) -> str:
        return f"{self.threads} threads of {self.cpu}" + (f" as {self.mcpu}" if self.mcpu else "")

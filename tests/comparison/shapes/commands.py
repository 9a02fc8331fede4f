"""What several test files share."""

from numerics.model.program.interpreter import Interpreter
from numerics.policy.catalog.backends import Facts
from numerics.runners.backends.base import AheadOfTime, Compiled


class Stored(AheadOfTime):
    """Its compiled form is a factor for the outputs."""

    name, facts, builds = "stored", Facts(isolated=False), 0

    def build(self, job, folder):
        self.builds += 1
        (folder / "factor").write_text("1.0" + " " * 1000)

    def open(self, job, folder):
        factor = float((folder / "factor").read_text())
        return Compiled(lambda *inputs: [each * factor for each in Interpreter().run(job.program, inputs)])

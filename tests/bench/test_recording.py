from bench.engine import recording
from nanprobe.engines.common.patching import observe


class Runner:
    def __init__(self):
        self.execute_model_state, self.prepared = None, 0

    def prepare_inputs(self):
        self.prepared += 1
        return f"batch {self.prepared}"

    def execute_model(self):
        self.execute_model_state = self.prepare_inputs()

    def sample_tokens(self):
        self.execute_model_state = None


def test_playback_runs_the_last_steps_observers_and_none_of_the_runners_work():
    runner, seen = Runner(), []
    observe(runner, "prepare_inputs", after=seen.append)
    for _ in range(2):  # one wrapper around another
        observe(runner, "execute_model", always=lambda: seen.append(runner.execute_model_state))
    observe(runner, "sample_tokens", always=lambda: seen.append(runner.execute_model_state))

    def serve():
        for _ in range(2):
            runner.execute_model()
            runner.sample_tokens()

    step = recording.last_step(runner, serve)
    seen.clear()
    step.play(is_traced=False)
    assert seen == []
    step.play(is_traced=True)
    assert (seen, step.batch, runner.prepared) == (["batch 2"] * 3 + [None], "batch 2", 2)
    serve()
    assert runner.prepared == 4

"""An environment that only takes time: one episode in ten is ten times slower."""

import time

import covey

QUICK_SECONDS = 0.1


class Slow(covey.Environment):
    max_turns = 1

    def step(self, reply: str) -> covey.Step:
        time.sleep(QUICK_SECONDS * (10 if self.random.random() < 0.1 else 1))
        return covey.Step(done=True)

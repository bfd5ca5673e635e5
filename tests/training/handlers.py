from ignite.engine import Events


class On:
    """A handler that calls `action(engine)` at an event."""

    def __init__(self, action, event=Events.ITERATION_COMPLETED):
        self.action, self.event = action, event

    def attach(self, engine):
        engine.add_event_handler(self.event, self.action)


def before(stage, done, action):
    """Calls `action()` as the iteration after `done` of `stage` begins."""

    def check(engine):
        if (engine.stage, engine.budget.done) == (stage, done):
            action()

    return On(check, Events.ITERATION_STARTED)

from shadowcap.shadow import QUIT, Tick


class Counter:
    def __init__(self):
        self.count = self.ticks = 0

    def update(self, message):
        if isinstance(message, Tick):
            self.ticks += 1
        elif message == "twice":
            return ["up", "up"]
        elif message == "quit":
            return ["up", QUIT, "up"]
        else:
            self.count += 1

    def view(self, width, height):
        return f"{width}x{height}\ncount {self.count}\nticks {self.ticks}"


class CappedCounter(Counter):
    def update(self, message):
        super().update(message)
        self.count = min(self.count, 2)


def create_view_model(function):
    """Return a model class whose `view` returns `function()`."""
    return type("Showing", (Counter,), {"view": lambda self, width, height: function()})


def run_counting_scenario(session, frame_count=4):
    session.init()
    for _ in range(frame_count):
        session.send("up")
        session.tick()
        session.capture_frame()


def capture_one_frame(session):
    session.capture_frame()

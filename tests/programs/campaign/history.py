"""Judges what one client reported about its bundle. A seed names contents; 0 is no bundle."""


class History:
    def __init__(self):
        self.durable = {0}  # What a later daemon may have.
        self.latest = (None, 0)  # A daemon, and what it was last known to have.
        self.versions = {}  # By seed.
        self.seeds = {0: 0}  # By version.
        self.doubts = set()  # Attempts with no answer: a seed, and the one that it was to replace.

    def tried(self, seed, expected_version):
        self.doubts.add((seed, self.seeds[expected_version]))

    def acknowledged(self, seed, version, kept, daemon):
        self.doubts.discard((seed, self.latest[1]))
        self._learn(seed, version, kept, daemon)

    def saw(self, seed, version, kept, daemon):
        possible = {self.latest[1]} if daemon == self.latest[0] else set(self.durable)
        for _ in self.doubts:
            possible |= {new for new, old in self.doubts if old in possible}
        assert seed in possible, f"found {seed}, where only {possible} can be"
        self.doubts = {(new, old) for new, old in self.doubts if new == 0 or new != seed}
        self._learn(seed, version, kept, daemon)

    def _learn(self, seed, version, kept, daemon):
        if seed:
            assert self.versions.setdefault(seed, version) == version, f"{seed} was published twice"
            assert self.seeds.setdefault(version, seed) == seed, f"version {version} was repeated"
        self.durable = {seed} if kept else self.durable | {seed}
        self.latest = (daemon, seed)

    def read(self, line):
        verb, *words = line.split()
        assert verb != "wrong", line
        if verb == "try":
            self.tried(*map(int, words))
        elif verb in ("ack", "saw"):
            (self.saw if verb == "saw" else self.acknowledged)(*map(int, words[:3]), words[3])

"""The multiple-choice question of lesson 09."""

from retrylab.grading.exercises.question import Part, question

q_stateful_everywhere = question(
    "q_stateful_everywhere",
    {
        "against": Part(
            prompt="A colleague wants every tool to keep its set-up in a session, for speed. What "
            "is the best case against that?",
            choices={
                "a": "Sessions are slower than a shared cache, even while nothing fails.",
                "b": "Sessions tie each caller to one process, for a gain that is often small.",
                "c": "Sessions make it impossible to run more than one instance of a tool.",
                "d": "Sessions turn tools that were all safe to retry into ones that are not.",
            },
            reasons={
                1: "Each call has to look its session up in Redis before it can start.",
                2: "A stateless tool has no effects, so repeating it can do no harm.",
                3: "A crash or deploy then loses work, and load follows sessions, not calls.",
                4: "A balancer has no way to tell which instance holds a given session.",
            },
            answer=("b", 3),
            feedback={
                "a": "With no crashes, affinity had the lowest latency. It has other costs.",
                "c": "Affinity ran on three instances. How evenly, and what did a crash do?",
                "d": "A stateless write was never safe to retry without a key.",
                1: "A session in memory needs no Redis. That is why it is quick.",
                2: "A stateless tool can have effects: charging a card is one.",
                4: "A balancer can route by session: the session's id can name its instance.",
            },
        ),
        "cache": Part(
            prompt="When does a stateless tool with an outside cache get most of that speed?",
            choices={
                "a": "When the set-up opens something live, such as a shell or a transaction.",
                "b": "When each call has inputs of its own, and so a set-up of its own.",
                "c": "When the set-up is so quick that it takes less than a trip to Redis.",
                "d": "When the set-up is slow, and yields data that many calls can reuse.",
            },
            reasons={
                1: "A hit swaps the set-up for one round trip, and a miss only costs time.",
                2: "Redis keeps the connection or the process alive for the next instance.",
                3: "A cached value is always current, so that nothing needs invalidating.",
                4: "Reading from Redis is faster than reading the process's own memory.",
            },
            answer=("d", 1),
            feedback={
                "a": "A process or a lock cannot be serialized. That needs a session.",
                "b": "Then every call misses, and pays for the cache on top of the set-up.",
                "c": "Then redoing the set-up is faster than fetching it.",
                2: "Redis holds bytes, not processes or connections.",
                3: "A cached value goes stale unless its key holds all that it depends on.",
                4: "Memory is faster. The cache comes close because set-up is far slower.",
            },
        ),
    },
    lesson="09",
    model_answer=(
        "A session saves a round trip or so per call over a cache, and you pay for it in "
        "operations: routing by session, uneven load, work lost at each crash and deploy, leaks "
        "and expiry to manage, and retries that must inspect state. When the set-up is slow and "
        "its result is plain data, decided by inputs that fit in a key and used more than once, "
        "a shared cache removes nearly all of it and any instance can still serve any call. Keep "
        "sessions for what cannot be copied: a running process, a lock, an open transaction."
    ),
    hints=(
        "Compare the rows for affinity and for the cache, first without crashes and then with.",
        "Besides the mean latency, compare the load per instance and the items redone.",
        "A cache holds bytes, and pays off only on a hit that saves more than it costs.",
    ),
)

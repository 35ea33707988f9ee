"""The multiple-choice question of lesson 04."""

from retrylab.grading.exercises.question import Part, question

q_create_ticket = question(
    "q_create_ticket",
    Part(
        prompt="`create_ticket` is stateless and has no protection against repeats. A call to "
        "it times out. What can a retry do, and what makes it safe?",
        choices={
            "a": "It cannot add a second ticket, so it is safe just as it is.",
            "b": "It may add a second ticket. Wait long enough before you retry.",
            "c": "It may add a second ticket. Reuse one key that the server honours.",
            "d": "It may add a second ticket. Look first, and retry if you find no ticket.",
        },
        reasons={
            1: "A stateless tool keeps nothing between calls that a repeat could collide with.",
            2: "The first attempt may have run or may still, and only the server sees both.",
            3: "A timeout cancels the request, though that takes a while to reach the server.",
            4: "A retry may reach another instance, which has not heard of the first attempt.",
        },
        answer=("c", 2),
        feedback={
            "a": "Stateless says where a call can be served. It says nothing about the effect.",
            "b": "If only the response was lost, the ticket exists however long you wait.",
            "d": "Looking helps, but the first request can land just after you have looked.",
            1: "The instance keeps nothing, but the ticket is kept, and so is a second one.",
            3: "A timeout only stops the caller waiting. The server carries on.",
            4: "The very same instance would create a second ticket too.",
        },
    ),
    lesson="04",
    model_answer="A timeout leaves the outcome unknown, so a retry may create a second ticket. "
    "Being stateless is no help: the ticket is an effect that outlives the call. Make one key for "
    "the intent, send it with every attempt, and have the server create the ticket once per key "
    "and replay its response. Where it cannot, look for the ticket and otherwise report 'unknown'.",
    hints=(
        "List the possible states of the first request: lost, served, or still in flight.",
        "Try each choice against a lost response, and then against a request that arrives late.",
    ),
)

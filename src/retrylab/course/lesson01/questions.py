"""The multiple-choice question of lesson 01."""

from retrylab.grading.exercises.question import Part, question

q_exactly_once = question(
    "q_exactly_once",
    Part(
        prompt="A caller wants its request delivered exactly once over a network that can lose "
        "messages. What can it have?",
        choices={
            "a": "Exactly-once delivery, provided that every acknowledgement is acknowledged too.",
            "b": "One effect, by repeating the request to a receiver that recognises repeats.",
            "c": "Exactly-once delivery, provided that the timeout exceeds the slowest response.",
            "d": "Nothing better than a choice between lost effects and repeated effects.",
        },
        reasons={
            1: "Each further acknowledgement shrinks the doubt, until none of it is left.",
            2: "TCP already resends what is lost and throws away what arrives twice.",
            3: "A timeout can mean a lost request or a lost response; only the receiver knows.",
            4: "A response that has not come within the timeout was never going to be sent.",
        },
        answer=("b", 3),
        feedback={
            "a": "Some message is the last, and its sender never learns whether it arrived.",
            "c": "A lost response never comes, however long the timeout.",
            "d": "That is true of deliveries. But a second delivery need not be a second effect.",
            1: "The doubt only moves to the last message. The lesson's table shows it for each n.",
            2: "Only within one connection. When that breaks, the caller is left in doubt.",
            4: "The handler may have run and responded, or may be running still.",
        },
    ),
    lesson="01",
    model_answer=(
        "After a timeout the sender cannot distinguish a lost request from a lost "
        "response. If it stops, the request may never be delivered; if it retries, it may be "
        "delivered twice. More acknowledgements only move that uncertainty to the last one. So "
        "deliver at least once, and have the receiver recognise repeats: many deliveries, one "
        "effect."
    ),
    hints=(
        "Distinguish delivery (a request arrives) from effect (a card is charged).",
        "Which side has the information that the other lacks?",
    ),
)

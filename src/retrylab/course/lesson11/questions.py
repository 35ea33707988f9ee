"""Defines lesson 11's multiple-choice question, `q_choose_architecture`."""

from retrylab.grading.exercises.question import Part, question

_DESIGNS = {
    "stateless": "store nothing, and run the request again after a crash",
    "thread": "store the conversation by thread id at the end of each turn",
    "durable": "checkpoint each decision and result, and resume from the last",
}

q_choose_architecture = question(
    "q_choose_architecture",
    {
        "tutor": Part(
            prompt="A tutor answers follow-up questions over several days. Its tools only read, "
            "and the app sends nothing but the newest message.",
            choices=_DESIGNS,
            reasons={
                1: "a conversation that lasts for days needs each of its steps checkpointed",
                2: "tools that only read leave nothing that has to be remembered",
                3: "earlier turns are needed, and a broken turn can simply be redone",
            },
            answer=("thread", 3),
            feedback={
                "stateless": "With no stored thread, the model cannot see the earlier questions.",
                "durable": "It works, but what harm would redoing a read-only turn do?",
                1: "No work is in progress between turns, however far apart they are.",
                2: "The tools have no effects, but the learner's earlier messages are needed.",
            },
        ),
        "buyer": Part(
            prompt="A buyer picks a supplier, orders from it, then books delivery, all in one "
            "turn. Both services honour keys. Asked twice, the model may pick differently.",
            choices=_DESIGNS,
            reasons={
                1: "a decision has to be on record before its effect, or it is made anew",
                2: "checkpoints make each call run exactly once, so no keys are needed",
                3: "the services honour keys, so a turn that is redone repeats nothing",
            },
            answer=("durable", 1),
            feedback={
                "stateless": "A second run may pick a second supplier, who never saw the key.",
                "thread": "A crash in mid-turn precedes the save, so nothing records the order.",
                2: "A crash between an effect and its checkpoint still repeats the call.",
                3: "A key only helps if the second run sends the same one to the same service.",
            },
        ),
        "tagger": Part(
            prompt="A tagger reads one support ticket and sets its category field. Any "
            "sensible category will do, and the caller retries until it gets a reply.",
            choices=_DESIGNS,
            reasons={
                1: "it writes to another system, and every write needs a checkpoint",
                2: "all input is in the request, and a second write replaces the first",
                3: "a model gives the same answer whenever it is given the same ticket",
            },
            answer=("stateless", 2),
            feedback={
                "thread": "There is no second turn that would read the thread.",
                "durable": "It works, but is anything worse after setting the field twice?",
                1: "Setting a field twice leaves one value. Only effects that add up need more.",
                3: "It may well answer differently. Why does that do no harm here?",
            },
        ),
    },
    lesson="11",
    model_answer="Ask what is lost if the worker dies and the request runs again. For the tagger, "
    "nothing: it stays stateless. For the tutor, the earlier turns: it needs a thread, but a turn "
    "can be redone. For the buyer, a decision that has already had an effect: it needs a "
    "checkpoint before each effect, and keys for the gap that remains.",
    hints=(
        "For each product, kill the worker at the worst moment and run the request again.",
        "Does a later request need an earlier one? Does a second run add to the first one's "
        "effects, or replace them?",
        "Each design is the simplest correct one for exactly one of the products.",
    ),
)

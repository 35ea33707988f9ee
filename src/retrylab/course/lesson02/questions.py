"""The multiple-choice question of lesson 02."""

from retrylab.grading.exercises.question import Part, question

_KINDS = {"a": "stateful", "b": "stateless"}

q_classify_tools = question(
    "q_classify_tools",
    {
        "translate": Part(
            prompt="`translate(text, language)` runs a model that each instance loads at start-up.",
            choices=_KINDS,
            reasons={
                1: "The loaded model stays in the instance's memory between calls.",
                2: "It returns exactly the same output for the same text every time.",
                3: "Nothing that it needs was left behind by an earlier call.",
            },
            answer=("b", 3),
            feedback={
                "a": "A fresh instance loads the same model. What would it be missing?",
                1: "True, but every instance has that model, whichever calls it has seen.",
                2: "A model may word it differently each time. Weather changes too, statelessly.",
            },
        ),
        "add_to_cart": Part(
            prompt=(
                "`add_to_cart(cart_id, item)` adds to a cart that an earlier `checkout` call "
                "opened in an instance's memory."
            ),
            choices=_KINDS,
            reasons={
                1: "It needs what an earlier call left in one particular instance.",
                2: "It changes something, and any tool that writes holds state.",
                3: "The cart's id is among the arguments, so the call is complete.",
            },
            answer=("a", 1),
            feedback={
                "b": "Send the call to an instance that never saw `checkout`. Where is the cart?",
                2: "Sending an email changes something too, and any instance can do that.",
                3: "The id only names the cart. Its contents are in one instance's memory.",
            },
        ),
        "get_balance": Part(
            prompt="`get_balance(account)` looks up an account number in the bank's database.",
            choices=_KINDS,
            reasons={
                1: "Its answer depends on the deposits that were made before the call.",
                2: "The arguments and a store that all instances reach are enough.",
                3: "It only reads, and a tool that only reads is always stateless.",
            },
            answer=("b", 2),
            feedback={
                "a": "There is stored data, but where? Could a fresh instance answer this call?",
                1: "It does, but those deposits are in the database and not in any instance.",
                3: "Reading a file from a cloned repository only reads, yet needs that instance.",
            },
        ),
    },
    lesson="02",
    model_answer=(
        "Ask whether a freshly started instance could answer. `translate` needs only its "
        "arguments and a model that every instance loads: stateless. `add_to_cart` needs a cart "
        "that lives in the instance that handled `checkout`: stateful. `get_balance` reads stored "
        "data, but the store is outside every instance and the call names the account: stateless. "
        "Neither writing data nor returning different results makes a tool stateful."
    ),
    hints=[
        "For each tool, imagine killing the instance just before the call.",
        "Stored data does not make a tool stateful. Ask where it is stored.",
        "Run the experiment. Then pick the reason that would hold for any tool, not just this one.",
    ],
)
